"""The tokenizer that a GGUF file holds, giving the ids that llama.cpp gives."""
