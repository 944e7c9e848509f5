"""The decode loop, and the ways to reach it."""
