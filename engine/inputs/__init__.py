"""Text and chat messages to token ids. Needs no torch."""
