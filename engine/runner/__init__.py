"""Turns a scheduled step into tensors and runs it on a device."""
