"""Quantised weights, which stay packed on their device."""
