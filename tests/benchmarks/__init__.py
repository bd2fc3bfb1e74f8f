"""Measurements of the whole service. They are run by hand, and no test depends on a time."""
