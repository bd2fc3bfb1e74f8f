"""What the service adds to Django's two database backends, and the upkeep of SQLite's files."""
