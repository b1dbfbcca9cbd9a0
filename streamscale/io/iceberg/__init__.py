"""The Iceberg format. PyIceberg lists a snapshot's files, and our own readers decode them."""
