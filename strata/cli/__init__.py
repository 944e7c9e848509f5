"""The `strata` command: the only reader of flags."""
