"""`backup FOLDER`: copies the database, the stored files and the secret key. It is safe to run while serving."""

import os
import sqlite3
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import CommandError, CommandParser

from inference_site import cli
from inference_site.backups.backup import back_up


class Command(cli.Command):
    help = "Copy the database, the stored files and the secret key to a folder. The service may keep running."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("folder", type=Path, help="a new folder, or an empty one")

    def handle(self, *, folder: Path, **_: Any) -> str:
        os.umask(0o077)
        try:
            manifest = back_up(folder := folder.expanduser().resolve())
        except (OSError, sqlite3.Error) as error:
            raise CommandError(f"Can't back up to {folder}: {error}") from error
        if not manifest.has_storage:
            return f"Backed up the database to {folder}. Its files are in {settings.STORAGE_URL}: copy them now."
        return f"Backed up the database and {len(manifest.stored_files)} stored files to {folder}."
