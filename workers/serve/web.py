"""The web server: uvicorn, on a socket that may be older than the process, so that a restart refuses no connection."""

import asyncio
import gc
import resource
import signal
import socket
from types import FrameType

import uvicorn
import uvloop
from django.conf import settings

from inference_site.asgi import Application
from inference_site.jobs.messaging.broker import broker
from workers.serve.address import BACKLOG
from workers.serve.connection import KEEP_ALIVE_SECONDS, Connection

GRACE_SECONDS = 2  # for the calls that a shutdown ends to get their error
OPEN_FILES = 10_000  # every open stream is one, and many systems start at 1,024 or fewer


class Server(uvicorn.Server):
    """uvicorn's server, which also runs the application's background tasks, and drains open calls as it stops."""

    def __init__(self, application: Application) -> None:
        config = uvicorn.Config(
            application,
            interface="asgi3",
            http=Connection,
            backlog=BACKLOG,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.DRAIN_SECONDS + GRACE_SECONDS,
        )
        super().__init__(config)
        self._application = application

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._application.running():
            await super().serve(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begins to stop. SIGTERM leaves open calls time to finish. Ctrl-C, or a second signal, leaves none."""
        seconds = settings.DRAIN_SECONDS if sig == signal.SIGTERM and not self.should_exit else 0
        self.should_exit = True
        loop = asyncio.get_running_loop()
        loop.call_soon_threadsafe(loop.call_later, seconds, self._dismiss)

    def _dismiss(self) -> None:
        """Ends the calls that are still open, and forces the exit shortly after."""
        self._application.relay.dismiss()
        asyncio.get_running_loop().call_later(GRACE_SECONDS, setattr, self, "force_exit", True)


def run_web(listener: socket.socket) -> None:
    """Serves on this socket until the process is told to stop."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < OPEN_FILES else OPEN_FILES, hard))
    server = Server(Application())
    broker().celery.amqp.router  # noqa: B018 (sets Celery up now, not during the first request)
    gc.freeze()
    uvloop.run(server.serve([listener]))
    broker().flush()
