"""Validation of automatic counts against manual counts in randomly sampled frames."""
