"""Reading sources and writing outputs, with a folder for each format."""
