"""What requests have used, kept apart from the requests so that it outlives them and is quick to read."""
