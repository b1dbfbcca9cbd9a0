"""What every layer shares: column types, keys, hashes and dates."""
