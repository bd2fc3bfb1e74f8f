"""The routes for operators' scripts: those under `/api/`, and `/metrics`."""
