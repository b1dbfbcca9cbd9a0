"""What Delta and Iceberg tables share. See docs/reading.md and docs/writing.md."""
