"""Previews: the predictions for the part of an image that is in view."""
