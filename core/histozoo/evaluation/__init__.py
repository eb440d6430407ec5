"""Evaluation of methods and models on held-out groups."""
