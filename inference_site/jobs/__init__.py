"""Requests as rows, their way to a worker, and the way back."""
