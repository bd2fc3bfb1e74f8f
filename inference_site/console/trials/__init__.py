"""Tries a model on stored requests: choosing them, and showing and exporting the report."""
