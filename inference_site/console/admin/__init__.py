"""One module for each table that the console shows. Importing them registers them."""

from inference_site.console.admin import batches, keys, models, requests, users

__all__ = ["batches", "keys", "models", "requests", "users"]
