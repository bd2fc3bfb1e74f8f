"""Rewrites JSON schemas in the keywords that llguidance enforces. What fits the result fits the caller's own schema."""
