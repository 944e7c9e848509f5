"""Each API is a request body that becomes an `Ask`, and a writer of its replies."""
