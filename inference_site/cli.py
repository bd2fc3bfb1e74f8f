"""The command line, which offers our commands and a few of Django's.

`--data-dir` decides the settings, so it is read before Django starts.
"""

import os
import sys
from argparse import ArgumentParser
from difflib import get_close_matches
from importlib.metadata import version
from typing import Any

import django
from django import db
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError, CommandParser, execute_from_command_line
from django.db.migrations.recorder import MigrationRecorder

from inference_site.common.datadir import DataDir
from inference_site.common.redis_url import redis_address
from inference_site.db.maintenance import sqlite_file

PROGRAM = "inference-site"
COMMANDS = {
    "serve": "Run the API, the console and the models on this machine.",
    "status": "List the service's processes on this machine.",
    "key": "Create an API key.",
    "batch": "Run a file of requests as a batch, and save the results.",
    "backup": "Copy the database, the stored files and the secret key to a folder.",
    "restore": "Put a backup in place.",
    "changepassword": "Set the password of a console user.",
    "setup": "Prepare an installation of separate web and worker processes.",
    "web": "Run one web process, with no models.",
    "worker": "Run the models on this machine, with no web process.",
    "migrate": "Update the database's tables, as serve and setup do.",
}
UNLISTED = ("replica", "shell", "check", "makemigrations")  # for a node, and for working on this project
STANDALONE = {"help", "status", "batch", "check", "makemigrations"}  # these need no installation
INSTALLING = {"serve", "setup", "migrate", "restore"}  # these can create one; every other command needs it to exist
SERVING = {"web", "worker"}  # each machine of an installation has a data folder of its own


def main() -> None:
    """Prepares the data folder and checks the settings as far as the command needs, and hands over to Django."""
    parser = ArgumentParser(PROGRAM, f"{PROGRAM} COMMAND [--data-dir FOLDER]", add_help=False, allow_abbrev=False)
    parser.add_argument("--data-dir", "--data_dir")
    options, arguments = parser.parse_known_args()
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:2], "--help"]
    if "--version" in arguments or arguments[:1] in (["version"], ["-V"], ["-v"]):
        return print(PROGRAM, version(PROGRAM))
    if not arguments or arguments[0] in ("-h", "--help"):
        return print(_help())
    if (name := arguments[0].partition("=")[0]) not in (*COMMANDS, *UNLISTED):
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, COMMANDS, 1, 0.7))
        parser.error(f"there is no command {name!r}.{guess} {PROGRAM} --help lists the commands.")
    data = DataDir.locate(options.data_dir)
    os.environ["INFERENCE_DATA_DIR"] = str(data.path)
    os.environ["DJANGO_SETTINGS_MODULE"] = "inference_site.settings"
    command = "help" if {"-h", "--help"} & set(arguments) else name
    if command in INSTALLING or (command in SERVING and os.environ.get("DATABASE_URL")):
        try:
            data.prepare()
        except OSError as error:
            sys.exit(f"Can't keep data in {data.path}: {error.strerror}. Choose another --data-dir.")
    try:
        settings.INSTALLED_APPS  # noqa: B018 (loads them, or Django would report a bad one as an unknown command)
        if command in SERVING | {"serve"}:
            redis_address()
    except (ImproperlyConfigured, OSError) as error:
        sys.exit(str(error))
    if command not in STANDALONE | INSTALLING:
        django.setup()
        _require_installation()
    return execute_from_command_line([PROGRAM, *arguments])


def _help() -> str:
    return "\n".join(
        [
            f"usage: {PROGRAM} COMMAND [FLAG ...]",
            "",
            "A self-hosted inference service with OpenAI's API. To start:",
            f"  {PROGRAM} serve HuggingFaceTB/SmolLM2-135M-Instruct",
            "",
            "commands:",
            *(f"  {name:16}{summary}" for name, summary in COMMANDS.items()),
            "",
            f"{PROGRAM} COMMAND --help lists a command's flags, and {PROGRAM} --version prints the version.",
        ]
    )


def _require_installation() -> None:
    """Exits if the database has no tables.

    A database that can't be reached is left to the command, which may wait for it.
    """
    file = sqlite_file()
    try:
        if (file is None or (file.is_file() and file.stat().st_size)) and MigrationRecorder(db.connection).has_table():
            return
    except db.Error:
        return
    except OSError as error:
        sys.exit(f"Can't use {file}: {error.strerror}. Run this as the user that runs the service.")
    finally:
        db.connection.close()
    if settings.DATABASE_URL:
        sys.exit("There is no installation in the database at DATABASE_URL. Check it, or run setup first.")
    sys.exit(
        f"There is no installation in {settings.DATA_DIR.path}. "
        "Give the --data-dir or the DATABASE_URL that the service uses, or run serve or setup first."
    )


class Command(BaseCommand):
    """The base of our commands, which adds `--data-dir` and reports an unusable database in one line."""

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
        except db.DatabaseError as error:
            raise CommandError(f"Can't use the database: {' '.join(str(error).split())}") from error
