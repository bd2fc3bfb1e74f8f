"""The HTTP API's views, its plumbing and its OpenAPI schema. The formats of generation are in `protocols`."""
