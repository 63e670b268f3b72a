"""Training the attention models, on the model owner's trusted machine."""
