"""The routes for operator keys: models, keys and metrics."""
