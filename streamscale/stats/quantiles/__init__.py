"""Quantiles: the t-digest, and the further passes that make its estimates exact."""
