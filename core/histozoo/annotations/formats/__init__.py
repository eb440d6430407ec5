"""A reader for each annotation format."""
