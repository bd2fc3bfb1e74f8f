"""The web server in this process, on a real socket. It has no worker, and none of the periodic tasks.

The tests' database refuses a read during another thread's write, so a test must not cause both at once.
"""

import asyncio
import socket
import threading
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse

import httpx
import pytest
import uvicorn
import uvloop

from inference_site.accounts.models import ApiKey
from inference_site.asgi import Application
from tests.e2e.service import PATIENCE
from workers.serve.web import Server


class Web:
    def __init__(self, application, server, address, stack):
        self.application, self.server, self._address, self._stack = application, server, address, stack

    def client(self, headers=None):
        url = "http://{}:{}".format(*self._address)
        return self._stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False))

    def connect(self):
        return self._stack.enter_context(socket.create_connection(self._address, PATIENCE))

    def post(self, route, body, *, size=None, **headers):
        """Sends as much as `body` of a request that declares `size`, and returns its socket."""
        headers = {"Host": "tests", "Content-Length": len(body) if size is None else size, **headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        (connection := self.connect()).sendall(f"POST {route} HTTP/1.1\r\n{head}\r\n".encode() + body)
        return connection


def response_on(connection):
    (response := HTTPResponse(connection)).begin()
    return response


def bearer(name="an app", **limits):
    """The header of a new key."""
    return {"Authorization": f"Bearer {ApiKey(name=name, **limits).issue()}"}


@pytest.fixture
def web(transactional_db, redis):
    with web_server() as server:
        yield server


@contextmanager
def web_server():
    application = Application()
    server = Server(application)

    async def serve():
        reading = asyncio.create_task(application.relay.read())
        await uvicorn.Server.serve(server, [listener])
        reading.cancel()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=uvloop.run, args=[serve()], daemon=True)).start()
        try:
            with ExitStack() as stack:
                yield Web(application, server, listener.getsockname(), stack)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
