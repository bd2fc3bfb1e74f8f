"""Follows a request from a web process, and gives its client the answer with no gap and no repeat."""
