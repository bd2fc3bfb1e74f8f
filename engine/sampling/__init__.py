"""Logits to tokens, for a whole step at once, with each sequence's own settings."""
