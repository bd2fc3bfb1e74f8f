"""The engine's process, and the socket between it and its worker."""
