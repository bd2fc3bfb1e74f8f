"""The API as OpenAPI describes it. Tests hold it to the parser and to real responses."""
