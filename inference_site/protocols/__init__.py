"""The wire formats of generation. Each parses a body into a request spec, and renders a stored answer or a stream.

To add one, write a module like `completions.py` that ends in an `ApiProtocol`, and list it in `table.py`.
"""
