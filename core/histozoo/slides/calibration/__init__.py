"""Calibration: what is estimated about an image, once and from that image alone, before any task runs."""
