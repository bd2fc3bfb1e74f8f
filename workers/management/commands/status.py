"""`status`: lists the service's processes on this machine."""

import json
from typing import Any

from django.conf import settings
from django.core.management import CommandParser

from inference_site import cli
from workers.process import pid_files


class Command(cli.Command):
    help = "List the service's processes on this machine."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", dest="as_json", help="for scripts")

    def handle(self, *, as_json: bool, **_: Any) -> str:
        processes = pid_files.running()
        if as_json:
            return json.dumps({"processes": processes})
        lines = [f"{entry['role']:9}{entry['pid']:<9}{entry['model'] or ''}".rstrip() for entry in processes]
        return "\n".join(lines) or f"Nothing is running from {settings.DATA_DIR.path}."
