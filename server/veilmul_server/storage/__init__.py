"""Where matrices are kept: on the device, in host memory and on disk."""
