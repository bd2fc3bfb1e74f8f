"""The operator's console: pages in Django's admin, for models, requests, batches, keys and usage."""
