"""API keys and the first credentials."""
