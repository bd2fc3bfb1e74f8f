"""Benchmarks, run as `python -m engine.bench`.

`workloads.py` has the standard workloads, which `local.py` runs on an engine and `remote.py` on a server. `options.py`,
`vision.py`, `cpu/` and `gpu/` hold the other commands.
"""
