"""Colour conversions: ICC profiles, stain vectors, stain augmentation and false colour."""
