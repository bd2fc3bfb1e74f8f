"""One module for each table that the console shows. Importing them registers them."""

from inference_site.console.admin import aliases, batches, keys, models, requests, teams, users

__all__ = ["aliases", "batches", "keys", "models", "requests", "teams", "users"]
