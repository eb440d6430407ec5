"""A reader module for each image format, and `registry`, which lists the formats."""
