"""The `veilmul-server` command. It starts in `main.py`."""
