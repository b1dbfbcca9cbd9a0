"""Transformed rows for the caller: the kind of frame that came in, a matrix, or batches."""
