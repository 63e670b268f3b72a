"""Sessions, uploads and calls. This is where `secret` is joined to `net`."""
