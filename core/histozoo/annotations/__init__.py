"""Annotations of regions and cells from QuPath, Fiji and other programs."""
