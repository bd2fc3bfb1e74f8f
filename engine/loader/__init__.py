"""From settings to a loaded model: the checks, the memory estimate, the device and the choice of backend."""
