"""The runner on PyTorch and transformers."""
