"""The hip backend."""
