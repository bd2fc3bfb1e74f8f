"""The Redis that `serve` runs when it is given none: no port, no files, and a socket that only its owner can reach."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.core.management import CommandError
from redis import Redis, RedisError

from inference_site.common.redis_url import client_options

PING_SECONDS = 1


@contextmanager
def private_redis(socket: Path) -> Iterator[list[str]]:
    """Makes a private folder for the socket, yields the command that runs Redis there, and then removes the folder."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise CommandError("Neither redis-server nor valkey-server is on PATH. Install one, or set REDIS_URL.")
    folder = socket.parent
    folder.mkdir(mode=0o700, exist_ok=True)
    if (found := folder.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise CommandError(f"{folder} is for Redis's socket, but other users can reach it. Remove it.")
    settings = {
        "port": 0,
        "unixsocket": socket,
        "unixsocketperm": 600,
        "dir": folder,
        "save": "",
        "appendonly": "no",
        "logfile": folder / "redis.log",
        "loglevel": "warning",
    }
    try:
        yield [program, *(part for name, value in settings.items() for part in (f"--{name}", str(value)))]
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def redis_probe() -> Callable[[], bool]:
    """Returns a function that tells whether Redis responds, within `PING_SECONDS`."""
    redis = Redis(**client_options(PING_SECONDS))

    def responds() -> bool:
        with suppress(RedisError):
            return bool(redis.ping())
        return False

    return responds
