"""The routes for operators' scripts: `/api/models`, `/api/keys` and `/metrics`."""
