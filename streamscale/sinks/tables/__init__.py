"""Delta and Iceberg tables as destinations. See docs/tables.md."""
