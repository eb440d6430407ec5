"""Discovery of plugins, pretrained models and weights."""
