"""Everything that touches a secret. Nothing here imports gRPC or torch.

The modules follow docs/protocol.md. Read `product.py` first, and then its steps:

    encoding     floats to integers and back            chunks       those steps around a product
    masking      putting the mask on and taking it off  pads/        the one-time pads
    freivalds    the check                              hiding       encrypting a matrix
    convolution  the same steps for a convolution       matrices     the secrets of one matrix
    entropy      where all randomness comes from        keys, sealing   what is kept on disk
"""
