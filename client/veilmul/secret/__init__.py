"""Everything that touches a secret. Nothing here imports gRPC or torch.

Read `product.py` first: it is the protocol, and the other modules are its steps.
"""
