"""The formulas on NumPy arrays, and sums over rows that are in memory."""
