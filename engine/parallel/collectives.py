"""The ranks' collectives, on torch.distributed: NCCL between GPUs, and gloo between processes on a CPU.

A group belongs to one engine, so torch's default group is left to the caller. Every socket is bound to loopback.
"""

import os
import socket
import threading
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from engine.models.layers.shard import Split

LOOPBACK = "127.0.0.1"
JOIN_TIMEOUT = timedelta(seconds=120)  # all ranks are running by then
TIMEOUT = timedelta(seconds=600)  # of a collective, for which one rank may wait while another compiles
NCCL_ENVIRONMENT = {  # it takes these only from there. The last turns off a port for its diagnostics
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


def host_store(ranks: int) -> distributed.TCPStore:
    """Returns the store at which the ranks meet. Left to itself, it would listen on every address."""
    listener = socket.create_server((LOOPBACK, 0))
    port, options = listener.getsockname()[1], {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return distributed.TCPStore(LOOPBACK, port, ranks, True, JOIN_TIMEOUT, **options)  # type: ignore[arg-type]


def find_store(port: int, ranks: int) -> distributed.TCPStore:
    return distributed.TCPStore(LOOPBACK, port, ranks, False, JOIN_TIMEOUT, wait_for_workers=False)


class RankGroup:
    """Implements `Collectives`. On a GPU they are only queued, in the current stream's order, and can be captured."""

    def __init__(self, store: distributed.Store, rank: int, ranks: int, device: torch.device) -> None:
        """Waits until every rank has made its own."""
        self.device, self.ranks = device, ranks
        self._store = store
        self._scratch = [torch.empty(0)]  # captured steps point into the outgrown ones
        self._backend = (_nccl if device.type == "cuda" else _gloo)(store, rank, ranks)
        self.sum(torch.zeros(1, device=device))  # NCCL connects at the first collective, which a capture must not be

    def sum(self, x: Tensor) -> None:
        """On a CPU it adds in the ranks' order. A ring's order goes by a value's place, and so by the batch."""
        if x.is_cuda:
            self._backend.allreduce([x]).wait()
            return
        first, second, *others = self._from_all(x)
        torch.add(first, second, out=x)
        for other in others:
            x += other

    def gather(self, own: Tensor, split: Split, out: Tensor) -> None:
        padded = own.new_empty(len(own), len(split.parts[0]))
        padded[:, : split.size] = own
        for part, values in zip(split.parts, self._from_all(padded), strict=True):
            out[:, part.start : part.stop] = values[:, : len(part)]

    def scratch(self, like: Tensor, width: int) -> Tensor:
        if len(self._scratch[-1]) < (size := len(like) * width):
            self._scratch.append(like.new_empty(max(size, 2 * len(self._scratch[-1]))))
        return self._scratch[-1][:size].view(len(like), width)

    def broadcast(self, x: Tensor) -> None:
        """Copies rank 0's contiguous tensor to the others'."""
        self._backend.broadcast([x], distributed.BroadcastOptions()).wait()

    def abort_after(self, lost: "Future[str]") -> None:
        """Frees a GPU from a collective with a rank that is lost, which would never end. gloo notices by itself."""
        backend = self._backend

        def abort() -> None:  # it also waits until the graphs that hold collectives are freed
            lost.result()
            backend.abort()

        if self.device.type == "cuda":
            threading.Thread(target=abort, name="NCCL", daemon=True).start()

    def _from_all(self, x: Tensor) -> list[Tensor]:
        each = list(x.new_empty(self.ranks, *x.shape))
        self._backend.allgather([each], [x]).wait()
        return each


def _gloo(store: distributed.Store, rank: int, ranks: int) -> Any:
    backend: Any = distributed.ProcessGroupGloo
    options = backend._Options()
    options._devices, options._timeout, options._threads = [backend.create_device(hostname=LOOPBACK)], TIMEOUT, 1
    return backend(store, rank, ranks, options)


def _nccl(store: distributed.Store, rank: int, ranks: int) -> Any:
    os.environ.update(NCCL_ENVIRONMENT)
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    return distributed.ProcessGroupNCCL(store, rank, ranks, options)
