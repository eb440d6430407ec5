"""`new-plugin`: scaffolding for a third-party plugin."""
