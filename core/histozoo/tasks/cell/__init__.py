"""The cell task: cells are detected or imported, classified and counted."""
