"""The process that the menu scripts start: `python -m histozoo_qupath.menu REQUEST.json`."""
