"""The pixel task: every pixel of the tissue is classified, in overlapping windows, and summed by area."""
