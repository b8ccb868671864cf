"""A model and a source in, `Estimates` out. Each pass over the rows serves every engine."""
