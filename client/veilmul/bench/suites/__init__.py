"""One module for each suite that `veilmul bench` can run."""
