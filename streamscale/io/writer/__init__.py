"""Writing a transformed source. See docs/reading-and-writing.md."""
