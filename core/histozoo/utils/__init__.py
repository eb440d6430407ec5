"""General utilities: errors, files, progress, colours and geometry."""
