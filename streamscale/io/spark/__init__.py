"""What Spark adds to a lake."""
