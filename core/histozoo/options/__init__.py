"""Command options, each declared once for the command line, Python, napari and the manual."""
