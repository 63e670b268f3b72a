"""One-time pads. `stock.py` hands each out once, and `source.py` says what a source of them is.

To add a source, write its file and list it in `catalog.py`.
"""
