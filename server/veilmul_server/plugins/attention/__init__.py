"""The user-attention and skip-attention models. docs/attention/models.md describes them."""
