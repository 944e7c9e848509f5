"""Check, sample and verify: the interface, the NumPy reference and the portable kernels."""
