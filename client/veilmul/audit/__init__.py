"""`veilmul audit`: evidence, from a real server's traffic, for the claims of privacy and integrity.

The weak masks that serve as controls, and the client that outlives a failed check, exist only here.
"""
