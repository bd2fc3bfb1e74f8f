"""`setup`: what `serve` does before it starts anything, for an installation of `web` and `worker` processes."""

from typing import Any

from django.core.management import CommandParser

from inference_site import cli
from workers.serve.installation import Installation
from workers.serve.model_flags import add_model_flags


class Command(cli.Command):
    help = "Create or update the tables, register models, and make the first key and the admin."

    def add_arguments(self, parser: CommandParser) -> None:
        add_model_flags(parser)

    def handle(self, **options: Any) -> str:
        installation = Installation(options)
        installation.prepare()
        key, password = installation.ensure_credentials()
        shown = {"API key": key, "Password of admin": password}
        return "\n".join([*(f"{label}: {secret}" for label, secret in shown.items() if secret), "Set up."])
