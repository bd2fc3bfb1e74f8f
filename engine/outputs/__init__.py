"""Sampled tokens to text, and the decision that an answer has ended. Needs no torch."""
