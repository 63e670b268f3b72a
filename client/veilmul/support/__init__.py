"""Plumbing for the rest of the client. Nothing here knows the protocol."""
