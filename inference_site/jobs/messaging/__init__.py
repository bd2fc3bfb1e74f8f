"""All that passes through Redis: tasks, deltas and calls of a worker. Any of it may be lost."""
