"""The GPUs, cores and memory of this machine."""
