"""Opens the socket that the web server listens on."""

import errno
import socket

from django.core.management import CommandError, CommandParser

BACKLOG = 4096
EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # each wildcard address, and its loopback address


def add_address_flags(parser: CommandParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 admits other machines (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket, or raises a `CommandError` that says what to change."""
    if not 0 <= port < 2**16:
        raise CommandError(f"--port must be from 0 to {2**16 - 1}, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CommandError(f"Port {port} is already in use on {host}. Choose another with --port.") from error
        raise CommandError(f"Can't listen on {host}, port {port}: {error.strerror}.") from error


def local_url(listener: socket.socket) -> str:
    """Returns the URL at which this machine reaches the socket."""
    bound, port = listener.getsockname()[:2]
    host = EVERYWHERE.get(bound, bound)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
