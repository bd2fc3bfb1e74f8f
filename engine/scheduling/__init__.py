"""Which tokens run in each step, and where their keys and values live. Plain Python, no torch."""
