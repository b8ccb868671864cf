"""What users call and hold: signatures, docstrings and thin result classes."""
