"""The plugin contract: base classes, hooks and training data types."""
