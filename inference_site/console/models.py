"""The console's one table."""

from django.db import models
from django.utils import timezone


class Submission(models.Model):
    """A form that is being handled, or that has changed something."""

    digest = models.CharField(primary_key=True, max_length=64)
    location = models.TextField(blank=True)  # where a repeat leads; empty until it has been handled
    at = models.DateTimeField(default=timezone.now, db_index=True)

    class Meta:
        default_permissions = ()
