"""Talking to a server. Only masked data gets here."""
