"""A progress bar that stays short when standard error is a file or a pipe."""

import io
import sys
from typing import Any

from tqdm import tqdm

LINES = 10


class ProgressBar(tqdm):
    """Redraws itself on a terminal. Anywhere else it writes a line for each tenth of the work, and one as it closes."""

    def __init__(self, **options: Any) -> None:
        self._log = None if sys.stderr is None or sys.stderr.isatty() else sys.stderr
        self._logged = options.get("initial", 0)
        super().__init__(**options, **({"file": io.StringIO(), "bar_format": "{l_bar}{r_bar}"} if self._log else {}))

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self._log is None:
            super().display(msg, pos)
        elif self.total and self.total > self.n >= self._logged + self.total / LINES:
            self._write_line()

    def close(self) -> None:
        if self._log and not self.disable:
            self._write_line()
        super().close()

    def _write_line(self) -> None:
        self._logged = self.n
        print(str(self).replace("||", ""), file=self._log, flush=True)
