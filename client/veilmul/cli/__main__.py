"""`python -m veilmul.cli`, for a checkout that is not installed."""

from veilmul.cli import main

main()
