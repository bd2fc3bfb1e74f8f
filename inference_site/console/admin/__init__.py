"""One module for each table that the console shows. Importing them registers them."""

from inference_site.console.admin import (
    adapters,
    aliases,
    batches,
    keys,
    models,
    requests,
    spreadsheets,
    teams,
    trials,
    users,
)

__all__ = ["adapters", "aliases", "batches", "keys", "models", "requests", "spreadsheets", "teams", "trials", "users"]
