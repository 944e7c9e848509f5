"""The NumPy implementation: the CPU backend, and what every other backend is held against."""
