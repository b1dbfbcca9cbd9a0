"""Sets of files that are read as one table."""
