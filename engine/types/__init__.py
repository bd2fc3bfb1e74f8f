"""The values that cross the engine's edge: settings, requests, outputs and errors. The service stores them as JSON."""
