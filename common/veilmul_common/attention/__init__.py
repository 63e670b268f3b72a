"""From a user's rows to an attention model's inputs, the same in training and on the client."""
