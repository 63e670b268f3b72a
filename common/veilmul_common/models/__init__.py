"""What both ends know about torch models. Only these modules of the package import torch."""
