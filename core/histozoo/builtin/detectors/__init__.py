"""The built-in cell detectors."""
