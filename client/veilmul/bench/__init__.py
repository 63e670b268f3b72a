"""`veilmul bench`: the public SDK against a real server, beside computing locally."""
