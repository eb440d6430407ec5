"""Tiles, cells and pixels: where a model's patches come from, and how their results are summed."""
