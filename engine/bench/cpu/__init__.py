"""Measures how close the engine comes to what a CPU can do."""
