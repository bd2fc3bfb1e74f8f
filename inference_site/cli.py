"""The command line. `--data-dir` decides the settings, so it is read before Django starts."""

import os
import sys
from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError, CommandParser, execute_from_command_line
from django.db import DatabaseError

from inference_site.datadir import DataDir

READ_ONLY = {"help", "version", "status", "batch", "check", "makemigrations"}


def main() -> None:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--data-dir")
    options, arguments = parser.parse_known_args()
    data = DataDir.locate(options.data_dir)
    os.environ["INFERENCE_DATA_DIR"] = str(data.path)
    os.environ["DJANGO_SETTINGS_MODULE"] = "inference_site.settings"
    if arguments and arguments[0] not in READ_ONLY and not {"-h", "--help", "--version"} & set(arguments):
        try:
            data.prepare()
        except OSError as error:
            sys.exit(f"Can't keep data in {data.path}: {error.strerror}. Choose another --data-dir.")
    try:
        settings.INSTALLED_APPS  # noqa: B018 (Django would take a bad setting for an unknown command)
    except (ImproperlyConfigured, OSError) as error:
        sys.exit(str(error))
    execute_from_command_line([sys.argv[0], *arguments])


class Command(BaseCommand):
    """One of our commands: it takes `--data-dir`, and reports an unusable database in one line."""

    requires_system_checks: list[str] = []
    suppressed_base_arguments = {
        "--version",
        "--verbosity",
        "--settings",
        "--pythonpath",
        "--traceback",
        "--no-color",
        "--force-color",
    }

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, allow_abbrev=False, **kwargs)
        parser.add_argument("--data-dir", help="where state lives (default: $INFERENCE_DATA_DIR, or ./data)")
        return parser

    def execute(self, *args: Any, **options: Any) -> str | None:
        try:
            return super().execute(*args, **options)
        except DatabaseError as error:
            raise CommandError(f"Can't use the database: {' '.join(str(error).split())}") from error
