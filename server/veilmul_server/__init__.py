"""The server: exact integer products on stored matrices. It holds no secret of any client."""
