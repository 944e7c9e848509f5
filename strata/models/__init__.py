"""Runners that turn tokens into logits, and the tokenizers that go with them."""
