"""Transformed rows, made into batches for a training loop."""
