"""Writing features and their coordinates in the formats that other programs read."""
