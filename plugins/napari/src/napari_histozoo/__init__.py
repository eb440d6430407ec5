"""The napari plugin of histozoo. `napari.yaml` declares its readers, writer, sample data and panels."""
