"""The web server: uvicorn, on a socket that may be older than the process, so a restart refuses no connection."""

import asyncio
import gc
import socket

import uvicorn
import uvloop

from inference_site.asgi import Application
from inference_site.jobs.broker import broker

DRAIN_SECONDS = 3
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that we never close one as it is reused


class Server(uvicorn.Server):
    def __init__(self, application: Application) -> None:
        config = uvicorn.Config(
            application,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS + 2,
        )
        super().__init__(config)
        self._application = application

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._application.running():
            await super().serve(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._application.relay.dismiss)
        await super().shutdown(sockets)


def run_web(listener: socket.socket) -> None:
    server = Server(Application())
    broker().celery.amqp.router  # noqa: B018 (sets Celery up now, not during the first request)
    gc.freeze()
    uvloop.run(server.serve([listener]))
