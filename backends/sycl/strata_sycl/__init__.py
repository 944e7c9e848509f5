"""The sycl backend."""
