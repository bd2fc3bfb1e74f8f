"""`setup`: what `serve` does before it starts anything, for an installation of `web` and `worker` processes."""

from typing import Any

from django.core.management import CommandParser

from workers.serve import flag_parser
from workers.serve.installation import Installation


class Command(flag_parser.Command):
    help = "Create or update the tables, register models, and make the first key and the admin."

    def add_arguments(self, parser: CommandParser) -> None:
        Installation.add_flags(parser)

    def handle(self, **options: Any) -> str:
        installation = Installation(options)
        installation.prepare()
        key, password = installation.ensure_credentials()
        shown = {"API key": key, "Password of admin": password}
        return "\n".join([*(f"{label}: {secret}" for label, secret in shown.items() if secret), "Set up."])
