"""Benchmarks, run as `python -m engine.bench`."""
