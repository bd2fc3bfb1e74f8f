"""Keeps a node's two launchers running, one of workers and one of engines, while it has models that follow demand."""

import logging
import socket
import time
from contextlib import suppress

from workers.process.children import Backoff, Child, describe_exit, python
from workers.process.forking import READY

logger = logging.getLogger(__name__)

WARMING_SECONDS = 300  # for which a replica waits for them. The first start compiles the kernels
LONGEST_BACKOFF_SECONDS = 600


class Launcher:
    """One launcher's process, which is started again whenever it ends."""

    def __init__(self, command: list[str]) -> None:
        self.requests: socket.socket | None = None  # once it is ready
        self._command = command
        self._running: tuple[Child, socket.socket] | None = None
        self._backoff = Backoff(LONGEST_BACKOFF_SECONDS)

    @property
    def is_warming_up(self) -> bool:
        if self._running is None or self.requests:
            return False
        return time.monotonic() - self._running[0].started < WARMING_SECONDS

    def keep_running(self) -> None:
        if self._running and (not self._running[0].alive or self._running[0].frozen):
            self._backoff.note_exit(healthy=self.requests is not None)
            logger.warning("A launcher %s.", describe_exit(self.stop()))
        if self._running is None and self._backoff.due:
            ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)  # so that several processes can share our end
            with theirs:
                self._running = Child("launcher", [*self._command, str(theirs.fileno())], fds=[theirs.fileno()]), ours
        if self._running and not self.requests:
            with suppress(BlockingIOError):
                if self._running[1].recv(len(READY), socket.MSG_DONTWAIT) == READY:
                    self.requests = self._running[1]

    def stop(self) -> int | None:
        """Ends the process, if there is one, and returns its exit status. What it has forked goes on."""
        if self._running is None:
            return None
        (child, ours), self._running, self.requests = self._running, None, None
        ours.close()
        return child.close()


class Launchers:
    """Starts a node's workers: from its launchers if it has them, and otherwise as new programs."""

    def __init__(self, device: str) -> None:
        self._workers = Launcher(python("inference_site", "replica", "--launcher"))
        self._engines = Launcher(python("workers.ipc.engine_launcher", device))

    @property
    def is_warming_up(self) -> bool:
        """Whether they are still importing, in which case a new program would only do the same beside them."""
        return self._workers.is_warming_up or self._engines.is_warming_up

    def keep_running(self) -> None:
        self._workers.keep_running()
        self._engines.keep_running()

    def stop(self) -> None:
        self._workers.stop()
        self._engines.stop()

    def start_worker(self, replica_id: int, model_name: str, log: int) -> Child:
        if (workers := self._workers.requests) and (engines := self._engines.requests):
            try:
                return Child("worker", [str(replica_id)], model_name, [engines.fileno()], log, launcher=workers)
            except OSError as error:
                logger.warning("%s starts slowly, because %s.", model_name, error)
                self._workers.stop()  # one that hangs would hold the node up at every start
        return Child("worker", python("inference_site", "replica", str(replica_id)), model_name, log=log)
