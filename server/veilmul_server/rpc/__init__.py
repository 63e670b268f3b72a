"""The gRPC side of the server: its ports, who gets in, and the handlers for products."""
