"""`demo`: complete workflows on sample data."""
