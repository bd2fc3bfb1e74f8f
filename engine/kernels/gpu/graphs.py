"""CUDA graphs. They share one memory pool, which is safe because only one runs at a time and none keeps a result."""

from collections.abc import Callable

import torch


class Graphs:
    """Captures CUDA graphs on a stream of its own."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Runs `work` once, captures it, and returns the function that replays it."""
        # On first use Triton compiles, and cuBLAS sets up the stream's workspace. Neither may happen in a capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay
