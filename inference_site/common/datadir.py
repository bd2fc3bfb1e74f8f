"""The folder that holds an installation's state. Every file in it is for its owner only."""

import fcntl
import hashlib
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from inference_site.common.disk import locked, sync

DATABASE, SECRET_KEY, STORAGE = "db.sqlite3", "secret-key", "storage"


@dataclass(frozen=True)
class DataDir:
    """The paths in a data folder. Nothing is created until `prepare` is called."""

    path: Path

    @classmethod
    def locate(cls, given: str | None = None) -> "DataDir":
        """Returns the folder that is given, or else the one at INFERENCE_DATA_DIR, or else ./data."""
        return cls(Path(given or os.environ.get("INFERENCE_DATA_DIR") or "data").expanduser().resolve())

    @property
    def database(self) -> Path:
        return self.path / DATABASE

    @property
    def storage(self) -> Path:
        return self.path / STORAGE

    @property
    def run(self) -> Path:
        """The folder of pid files and locks, which mean something only while processes run."""
        return self.path / "run"

    @property
    def secret_key(self) -> str:
        return self._read(SECRET_KEY)

    @property
    def node_name(self) -> str:
        return self._read("node-name")

    @property
    def redis_socket(self) -> Path:
        """The socket of the Redis that `serve` starts.

        It is outside the data folder, whose path may be longer than the hundred bytes that a socket's can have.
        """
        name = hashlib.sha256(os.fsencode(f"{self.secret_key}{self.path}")).hexdigest()[:20]
        return Path("/tmp", f"inference-site-{name}", "redis.sock")

    def prepare(self) -> None:
        """Creates whichever of the folder, its secret key, its node name and its empty database are missing."""
        new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        sync(*(folder.parent for folder in new))
        self.run.mkdir(mode=0o700, exist_ok=True)
        self._create(SECRET_KEY, secrets.token_urlsafe(48))
        self._create("node-name", f"{socket.gethostname()}-{secrets.token_hex(3)}")
        self._create(DATABASE, "")  # SQLite gives its journal files this one's mode

    def sole_use(self) -> AbstractContextManager[None]:
        """Returns the lock that `serve` and `restore` hold. Entering it raises `BlockingIOError` if it is taken."""
        (lock := self.run / "serve.lock").touch(mode=0o600)
        return locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextmanager
    def worker_name(self) -> Iterator[str]:
        """Holds a name for a node that was given none: the first of this folder's that no running node has.

        It has the host's present name in it, so that copies of one machine's disk make different nodes.
        """
        with ExitStack() as stack:
            for number in count(1):
                (lock := self.run / f"node-{number}.lock").touch(mode=0o600)
                with suppress(BlockingIOError):
                    stack.enter_context(locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    break
            yield f"{socket.gethostname()}-{self.node_name.rpartition('-')[2]}-{number}"

    def _read(self, name: str) -> str:
        file = self.path / name
        return file.read_text().strip() if file.exists() else ""

    def _create(self, name: str, content: str) -> None:
        """Creates a file unless it exists. It appears whole or not at all, and the first of two processes wins."""
        if (self.path / name).exists():
            return
        with tempfile.NamedTemporaryFile("w", dir=self.path) as temporary, suppress(FileExistsError):
            temporary.write(content)
            temporary.flush()
            os.fsync(temporary.fileno())
            os.link(temporary.name, self.path / name)
        sync(self.path)
