"""What every layer shares: columns, paths, sizes and errors."""
