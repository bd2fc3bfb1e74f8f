"""Tensor parallelism: the processes of a split model, their collectives, and the runners that keep them in step."""
