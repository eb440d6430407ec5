"""Running a model over images and slides."""
