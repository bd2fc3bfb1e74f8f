"""What an installation needs before its processes start: tables, models, and the first key."""

import os
import re
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError, call_command

from inference_site.accounts.credentials import ensure_admin, ensure_first_key
from inference_site.accounts.roles import ensure_roles
from inference_site.db.maintenance import make_shrinkable
from inference_site.registry.models import ServedModel
from workers.serve.model_flags import flag, read_model_flags


class Installation:
    """The preparation that `serve` and `setup` share."""

    def __init__(self, options: dict[str, Any]) -> None:
        """Reads the flags and the environment, and refuses bad values. It changes nothing yet."""
        self.sources, self._flags = read_model_flags(options)
        self._key = os.environ.get("INFERENCE_API_KEY", "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise CommandError("INFERENCE_API_KEY must be ASCII with no spaces, since it is sent in a header.")

    def prepare(self) -> None:
        """Migrates the database, creates the roles, and registers the command line's models."""
        call_command("migrate", verbosity=0, skip_checks=True)
        make_shrinkable()
        ensure_roles()
        try:
            if self.sources:
                ServedModel.apply_command_line(self.sources, self._flags)
        except ValidationError as error:
            field, messages = next(iter(error.message_dict.items()))
            raise CommandError(f"{flag(field)}: {messages[0]}") from error

    def ensure_credentials(self) -> tuple[str | None, str | None]:
        """Makes the first key and the admin if they are missing. Returns each secret only if it is to be shown."""
        return ensure_first_key(self._key), ensure_admin(os.environ.get("INFERENCE_ADMIN_PASSWORD"))
