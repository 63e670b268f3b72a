"""What both ends must agree on: the protocol's numbers, fixed point and the wire format."""
