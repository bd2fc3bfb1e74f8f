"""Keeps a fixed set of processes running, and stops them in the reverse of the order they were started in."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from workers.process.children import Alarm, Backoff, Child, describe_exit

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 1
STEADY_SECONDS = 5  # a process that lasted this long is restarted at once
SILENT_SECONDS = 5  # one that hasn't responded for this long is replaced
STOP_SECONDS = 8
LONGEST_BACKOFF_SECONDS = 10


@dataclass
class Program:
    """A command to keep running, and the state of its process."""

    role: str
    command: Sequence[str]
    fds: Sequence[int] = ()  # that it inherits
    after_exit: Callable[[], None] | None = None
    responds: Callable[[], bool] = lambda: True
    responded_at: float = 0
    child: Child | None = None
    backoff: Backoff = field(default_factory=lambda: Backoff(LONGEST_BACKOFF_SECONDS))


class Supervisor:
    """Restarts each program when it exits or stops responding, with a backoff if it keeps failing."""

    def __init__(self) -> None:
        self._alarm = Alarm()
        self._programs: list[Program] = []

    def start(self, program: Program) -> None:
        self._programs.append(program)
        self._keep_running(program)

    def run(self) -> None:
        """Keeps the programs running, and returns on Ctrl-C or SIGTERM."""
        while not self._alarm.stopping:
            for program in self._programs:
                self._keep_running(program)
            self._alarm.sleep(INTERVAL_SECONDS)
        logger.info("Stopping." if self._alarm.out_of_time else "Finishing running requests. Signal again to stop now.")

    def close(self) -> None:
        """Stops the programs, the last one first."""
        for program in reversed(self._programs):
            if program.child:
                self._alarm.stop_children([program.child], STOP_SECONDS)

    def _keep_running(self, program: Program) -> None:
        """Kills a program's process if it has stopped responding, and starts another once the backoff allows."""
        if (child := program.child) and child.alive:
            if program.responds():
                program.responded_at = time.monotonic()
            elif time.monotonic() - max(program.responded_at, child.started) >= SILENT_SECONDS:
                logger.error("The %s process hasn't answered for %d seconds.", program.role, SILENT_SECONDS)
                child.close()
        if child and not child.alive:
            logger.error("The %s process %s, and will be restarted.", program.role, describe_exit(child.close()))
            program.backoff.note_exit(healthy=time.monotonic() - child.started >= STEADY_SECONDS)
            program.child = None
            if program.after_exit:
                program.after_exit()
        if program.child is None and program.backoff.due:
            program.child = Child(program.role, program.command, fds=program.fds)
