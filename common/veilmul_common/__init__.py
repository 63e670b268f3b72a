"""What client and server share: the wire format and fixed point. Nothing here is secret."""

__version__ = "0.1.0"
