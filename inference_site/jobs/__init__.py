"""Stored requests: their spec, their changes of state, and the messages between web processes and workers."""
