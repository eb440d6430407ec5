"""Pretraining of the cell detector, which scripts/build_detector.py runs."""
