"""`worker`: runs a node, which starts a worker process for each replica on this machine."""

import os
import socket
from typing import Any

from django.conf import settings
from django.core.management import CommandError, CommandParser

from inference_site import cli
from workers.node.node import NodeProcess
from workers.process import pid_files


class Command(cli.Command):
    help = "Run the replicas of every enabled model on this machine."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--name", help="shown in the admin; no two nodes may share one (default: host and pid)")

    def handle(self, *, name: str | None, **_: Any) -> None:
        if not settings.SHARED_REDIS_URL and not settings.DATA_DIR.redis_socket.parent.exists():
            raise CommandError("A node needs REDIS_URL and DATABASE_URL, or the --data-dir of a running serve.")
        pid_files.record("node", os.getpid())
        NodeProcess(name or f"{socket.gethostname()}-{os.getpid()}").run()
