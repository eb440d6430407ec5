"""Cell detection, contours, stain measurement and patch extraction."""
