"""Checks and then times all that only a GPU can show, in one command that needs no network."""
