"""The OpenAPI schema, generated from the structs that the views read and send. Tests hold it to real responses."""
