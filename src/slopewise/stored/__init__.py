"""Moments that are kept: their file, and `refresh`."""
