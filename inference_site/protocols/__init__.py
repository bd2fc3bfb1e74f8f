"""Wire formats. Each parses a body into a request spec, and renders a stored answer."""
