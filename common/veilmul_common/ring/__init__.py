"""Exact arithmetic on words mod 2^64 and on polynomials of them. It knows of no secret."""
