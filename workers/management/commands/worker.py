"""`worker`: runs a node, which starts a worker process for each replica on this machine."""

import os
from contextlib import ExitStack
from typing import Any

from django.conf import settings
from django.core.management import CommandError, CommandParser

from inference_site import cli
from workers.node.node import NodeProcess
from workers.process import pid_files
from workers.serve.labels import add_label_flag, read_labels

MAX_NAME_LENGTH = 300


class Command(cli.Command):
    help = "Run the replicas that are placed on this machine."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--name", help="no two nodes may share one (default: the host's, and the data folder's id)")
        add_label_flag(parser)

    def handle(self, *, name: str | None, labels: list[str], **_: Any) -> None:
        if not settings.SHARED_REDIS_URL and not settings.DATA_DIR.redis_socket.parent.exists():
            raise CommandError("A node needs REDIS_URL and DATABASE_URL, or the --data-dir of a running serve.")
        if name is not None and not (name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
            raise CommandError(f"--name must be 1 to {MAX_NAME_LENGTH} printable characters.")
        labels = read_labels(labels)
        pid_files.record("node", os.getpid())
        with ExitStack() as stack:
            NodeProcess(name or stack.enter_context(settings.DATA_DIR.worker_name()), labels).run()
