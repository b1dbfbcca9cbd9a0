"""The Delta format."""
