"""Copies a child's log to our own, and keeps its last lines to explain its exit."""

import os
import sys
import threading
from collections import deque
from contextlib import suppress

LINES = 40
LINE_BYTES = 1000
FLUSH_SECONDS = 1


class LogTail:
    """A pipe for a child's standard error. Give the child `fd`."""

    def __init__(self) -> None:
        reading, self.fd = os.pipe()
        self._lines: deque[bytes] = deque(maxlen=LINES)
        self._thread = threading.Thread(target=self._copy, args=[reading], daemon=True)
        self._thread.start()

    def close(self) -> str:
        """Closes the pipe and returns the last lines. Call it once the child has exited."""
        os.close(self.fd)
        self._thread.join(FLUSH_SECONDS)
        return b"".join(self._lines.copy()).decode(errors="replace").replace("\0", "").rstrip()

    def _copy(self, reading: int) -> None:
        with os.fdopen(reading, "rb") as pipe:
            while line := pipe.readline(LINE_BYTES):
                self._lines.append(line)
                with suppress(OSError):  # a full disk or a closed terminal mustn't block the child
                    os.write(sys.stderr.fileno(), line)
