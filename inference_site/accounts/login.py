"""The console's login form.

An attempt is recorded before its password is checked, so that attempts made at once are all counted.
"""

import logging
from datetime import timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone
from unfold.forms import AuthenticationForm

from inference_site.accounts.models import LoginAttempt, digest

logger = logging.getLogger(__name__)

WINDOW_MINUTES = 15
PER_NAME = 5  # counted for each address, so that no one elsewhere can lock a user out
PER_ADDRESS = 30


class ThrottledLoginForm(AuthenticationForm):
    """Refuses a login after too many recent failures from the same address."""

    def clean(self) -> dict[str, Any]:
        LoginAttempt.objects.filter(at__lt=timezone.now() - timedelta(minutes=WINDOW_MINUTES)).delete()
        address, name = self.request.META.get("REMOTE_ADDR", "")[:64], digest(self.cleaned_data.get("username", ""))
        attempt = LoginAttempt.objects.create(address=address, name=name)
        recent = LoginAttempt.objects.filter(address=address)
        if recent.count() > PER_ADDRESS or recent.filter(name=name).count() > PER_NAME:
            attempt.delete()
            logger.warning("Refused a login from %r, after too many that failed.", address)
            raise ValidationError(f"Too many failed logins. Try again in {WINDOW_MINUTES} minutes.")
        cleaned = super().clean()
        if self.get_user():
            recent.filter(name=name).delete()
        return cleaned
