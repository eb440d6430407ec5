"""The commands that convert models: `wrap`, `optimize` and `export`."""
