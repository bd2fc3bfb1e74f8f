"""`key create NAME`. Standard output holds the key and nothing else, so scripts can capture it."""

from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError, CommandParser, call_command

from inference_site import cli
from inference_site.accounts.models import ApiKey


class Command(cli.Command):
    help = "Create an API key and print it."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["create"])
        parser.add_argument("name", help="who or what will use it")
        parser.add_argument("--operator", action="store_true", help="let it manage models and keys, and read /metrics")

    def handle(self, *, name: str, operator: bool, **_: Any) -> None:
        key = ApiKey(name=name, operator=operator)
        try:
            key.clean_fields(exclude=["prefix", "digest"])
        except ValidationError as error:
            raise CommandError(f"NAME: {error.messages[0]}") from error
        if not name.isprintable():
            raise CommandError("NAME must be printable text.")
        call_command("migrate", verbosity=0, skip_checks=True)
        self.stdout.write(key.issue())
