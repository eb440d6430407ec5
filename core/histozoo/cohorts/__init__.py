"""Pooling of slide results by patient or animal, and statistical comparison of groups."""
