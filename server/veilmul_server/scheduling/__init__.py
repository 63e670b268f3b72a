"""Sharing the device between calls."""
