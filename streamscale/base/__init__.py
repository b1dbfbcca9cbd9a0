"""What every layer shares: column types, keys, hashes, dates, options and storage."""
