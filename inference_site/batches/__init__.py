"""Batches: each runs a file of requests, and writes files of results."""
