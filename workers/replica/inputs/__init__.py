"""Builds the engine's inputs from a request's spec: its prompts, its media and the bounds on its answer."""
