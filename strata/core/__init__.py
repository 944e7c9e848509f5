"""Every decoding decision, with no arrays, clock, threads or I/O."""
