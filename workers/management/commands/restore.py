"""`restore FOLDER`: puts a backup in place of the installation, which must be stopped."""

import os
import sqlite3
from pathlib import Path
from typing import Any

from django.core.management import CommandError, CommandParser

from inference_site import cli
from inference_site.backups.restore import restore


class Command(cli.Command):
    help = "Put a backup in place of the installation, which is kept aside. Stop the service first."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("folder", type=Path, help="one that backup wrote")

    def handle(self, *, folder: Path, **_: Any) -> str:
        os.umask(0o077)
        try:
            manifest, aside = restore(folder := folder.expanduser().resolve())
        except (OSError, sqlite3.Error) as error:
            raise CommandError(f"Can't restore {folder}: {error}") from error
        lines = [
            f"Restored the backup of {manifest.taken_at:%Y-%m-%d %H:%M:%S} UTC. Keys revoked since then work again."
        ]
        if not manifest.has_storage:
            lines.append("It has no stored files, since they were in a bucket. Put your copy of that back too.")
        if aside:
            lines.append(f"What it replaced is in {aside}. Delete that folder once you no longer need it.")
        return "\n".join(lines)
