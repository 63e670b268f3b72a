"""Hosted models: publishing bundles, and serving them."""
