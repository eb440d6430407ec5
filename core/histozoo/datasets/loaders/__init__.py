"""One loader for each layout of training data."""
