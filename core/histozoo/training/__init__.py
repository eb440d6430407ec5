"""Training a model from labelled patches."""
