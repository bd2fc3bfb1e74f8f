"""Starts, watches and lists child processes."""
