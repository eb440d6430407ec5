"""Labelled images, their patches, and folds that keep patients apart."""
