"""Who is who: tenants, their tokens, and certificates."""
