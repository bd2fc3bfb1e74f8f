"""The `key create NAME` command. Standard output holds the key and nothing else, so scripts can capture it."""

from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError, CommandParser

from inference_site import cli
from inference_site.accounts.models import ApiKey


class Command(cli.Command):
    help = "Create an API key and print it."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["create"])
        parser.add_argument("name", help="who or what will use it")
        add = parser.add_mutually_exclusive_group().add_argument
        add("--operator", action="store_true", help="let it manage models and keys, and read /metrics")
        add("--metrics-only", action="store_true", help="let it read /metrics, and do nothing else")

    def handle(self, *, name: str, operator: bool, metrics_only: bool, **_: Any) -> None:
        key = ApiKey(name=name, operator=operator, metrics_only=metrics_only)
        try:
            key.clean_fields(exclude=["prefix", "digest"])
        except ValidationError as error:
            raise CommandError(f"NAME: {error.messages[0]}") from error
        if not name.isprintable():
            raise CommandError("NAME must be printable text.")
        self.stdout.write(key.issue())
