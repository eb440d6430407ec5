"""Multiple-instance learning from slide labels for the built-in aggregators, implemented in NumPy."""
