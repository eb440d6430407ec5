"""The parts of `wrap`: a reader for each format of external model, and the graphs around its network."""
