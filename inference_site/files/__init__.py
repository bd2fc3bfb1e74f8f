"""Files that keys upload, and those that batches write."""
