"""What Delta and Iceberg tables share. See docs/tables.md."""
