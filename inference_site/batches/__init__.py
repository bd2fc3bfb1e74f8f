"""Batches: a file of requests in, and files of results out."""
