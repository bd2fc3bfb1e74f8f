"""API keys, the console's roles and login, and the first credentials."""
