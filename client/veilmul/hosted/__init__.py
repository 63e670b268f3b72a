"""Models that a server hosts: pinned, checked, and run here with remote weights."""
