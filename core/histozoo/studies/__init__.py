"""A directory of images with its annotations, model and results. napari's Study panel is a front end to this."""
