"""Helpers for the tests of core and of every plugin."""
