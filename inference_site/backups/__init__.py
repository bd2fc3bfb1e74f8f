"""Copies an installation that runs on SQLite to a folder, and puts such a copy back."""
