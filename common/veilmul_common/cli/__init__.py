"""What the `veilmul` and `veilmul-server` commands share."""
