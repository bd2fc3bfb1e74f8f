"""`web`: runs the API and the admin alone."""

import socket
from argparse import SUPPRESS
from typing import Any

from django.core.management import CommandParser

from inference_site import cli
from workers.serve.address import add_address_flags, listen
from workers.serve.web import run_web


class Command(cli.Command):
    help = "Run one web process, with no models. serve does this for you."

    def add_arguments(self, parser: CommandParser) -> None:
        add_address_flags(parser)
        parser.add_argument("--fd", type=int, help=SUPPRESS)

    def handle(self, *, host: str, port: int, fd: int | None, **_: Any) -> None:
        run_web(listen(host, port) if fd is None else socket.socket(fileno=fd))
