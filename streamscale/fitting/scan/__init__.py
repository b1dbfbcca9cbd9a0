"""One pass over a source."""
