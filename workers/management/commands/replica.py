"""`replica ID`: runs the worker of one replica, or the launcher of workers. Nodes run this command; people don't."""

import os
import socket
from typing import Any

from django.core.management import CommandParser
from django.db import connection

from inference_site import cli
from inference_site.jobs.messaging.broker import broker
from inference_site.registry.models import Replica
from workers.process.forking import serve_forks
from workers.replica.consumer import preload
from workers.replica.worker import Worker


class Command(cli.Command):
    help = "Run the worker of one replica. A node does this for you."

    def add_arguments(self, parser: CommandParser) -> None:
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument("replica_id", type=int, nargs="?")
        which.add_argument("--launcher", type=int, metavar="FD", help="fork a worker for each request on this socket")

    def handle(self, *, replica_id: int, launcher: int | None, **_: Any) -> None:
        if launcher is None:
            _run_worker(replica_id)
        else:
            preload()
            serve_forks(launcher, lambda arguments, fds: _run_worker(int(arguments[0]), socket.socket(fileno=fds[0])))


def _run_worker(replica_id: int, engine_launcher: socket.socket | None = None) -> None:
    if replica := Replica.objects.select_related("model").filter(pk=replica_id).first():
        connection.close()
        Worker(replica, engine_launcher).run()
        broker().flush(1)
        os._exit(0)  # an ordinary exit would wait for task threads, whose engine is gone
