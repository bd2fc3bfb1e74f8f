"""`replica ID`: runs the worker of one replica. Nodes run this command; people don't."""

import os
from typing import Any

from django.core.management import CommandParser
from django.db import connection

from inference_site import cli
from inference_site.jobs.messaging.broker import broker
from inference_site.registry.models import Replica
from workers.replica.worker import Worker


class Command(cli.Command):
    help = "Run the worker of one replica. A node does this for you."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("replica_id", type=int)

    def handle(self, *, replica_id: int, **_: Any) -> None:
        if replica := Replica.objects.select_related("model").filter(pk=replica_id).first():
            connection.close()
            Worker(replica).run()
            broker().flush(1)
            os._exit(0)  # an ordinary exit would wait for task threads, whose engine is gone
