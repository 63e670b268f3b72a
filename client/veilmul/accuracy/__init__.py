"""Noticing and repairing outputs that fixed point would lose."""
