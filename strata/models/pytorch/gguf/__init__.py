"""A GGUF file as a transformers model whose weights stay packed."""
