"""The statistics, each written once, as arithmetic that is generic in its element type.

An element holds one value per group or row: a NumPy array, a Polars expression or SQL text.
Vectors and matrices are Python containers of elements, indexed by integers.
"""
