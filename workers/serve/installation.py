"""What an installation needs before its processes start: tables, models, and the first key."""

import logging
import os
import re
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError, CommandParser, call_command
from django.db import transaction

from inference_site.accounts.credentials import ensure_admin, ensure_first_key, ensure_listed_keys
from inference_site.accounts.roles import ensure_roles
from inference_site.db.maintenance import make_shrinkable
from inference_site.registry.models import ServedModel
from workers.serve.lora_flags import CommandLineAdapters
from workers.serve.model_flags import add_model_flags, flag, read_model_flags

logger = logging.getLogger(__name__)


class Installation:
    """The preparation that `serve` and `setup` share."""

    @staticmethod
    def add_flags(parser: CommandParser) -> None:
        keys = "the API keys; other users can see a command line, so prefer --config or $INFERENCE_API_KEY"
        parser.add_argument("--api-key", action="extend", nargs="+", default=[], metavar="KEY", help=keys)
        add_model_flags(parser)

    def __init__(self, options: dict[str, Any]) -> None:
        """Reads the flags and the environment, and refuses bad values. It changes nothing yet."""
        self.models = read_model_flags(options)
        self.listed_keys = [key for key in map(str.strip, options["api_key"]) if key]
        self._key = os.environ.get("INFERENCE_API_KEY", "").strip()
        for source, keys in (("--api-key", self.listed_keys), ("INFERENCE_API_KEY", [self._key])):
            if not re.fullmatch(r"[!-~]*", "".join(keys)):
                raise CommandError(f"{source} must be ASCII with no spaces, since it is sent in a header.")
        if len(self.listed_keys) > 1 and not self.models.sources:  # or a model's name could become a key
            raise CommandError("--api-key takes every value after it. With several, give the model first.")
        for note in self.models.notes:
            logger.warning("%s", note)

    def prepare(self, *, is_a_node: bool = False) -> None:
        """Migrates the database, creates the roles, and registers the command line's models and adapters.

        A machine that is to run them checks the adapters first.
        """
        call_command("migrate", verbosity=0, skip_checks=True)
        make_shrinkable()
        ensure_roles()
        if not self.models.sources:
            return
        adapters = CommandLineAdapters(self.models.adapters)
        if is_a_node:
            adapters.check(self.models.sources, self.models.settings)
        try:
            with transaction.atomic():
                adapters.remove_others()
                ServedModel.apply_command_line(self.models.sources, self.models.settings)
                adapters.register()
        except ValidationError as error:
            field, messages = next(iter(error.message_dict.items()))
            raise CommandError(f"{flag(field)}: {messages[0]}") from error

    def ensure_credentials(self) -> tuple[str | None, str | None]:
        """Makes the keys and the admin if they are missing. Returns each secret only if it is to be shown."""
        if self.listed_keys:
            ensure_listed_keys(self.listed_keys)
        key = None if self.listed_keys else ensure_first_key(self._key)
        return key, ensure_admin(os.environ.get("INFERENCE_ADMIN_PASSWORD"))
