"""Readers of the fitted state: drift, and pictures of what was fitted."""
