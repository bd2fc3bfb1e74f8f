"""Finds a key's requests by their metadata. The metadata is in the request's spec, and a label only indexes it."""

import hashlib
import json
from collections.abc import Mapping

from django.db import models

from inference_site.accounts.models import ApiKey


class Label(models.Model):
    """One pair of a stored request's metadata, with copies of the columns by which its key's requests are listed."""

    request = models.ForeignKey("jobs.Request", models.CASCADE, related_name="labels")
    key = models.ForeignKey(ApiKey, models.DO_NOTHING, related_name="+", db_constraint=False, db_index=False)
    digest = models.CharField(max_length=32)
    created_at = models.DateTimeField()

    class Meta:
        indexes = [models.Index(name="label_by_time", fields=["key", "digest", "created_at", "request"])]

    def __str__(self) -> str:
        return self.digest


def label_digests(metadata: Mapping[str, str]) -> list[str]:
    return [hashlib.sha256(json.dumps(pair).encode()).hexdigest()[:32] for pair in metadata.items()]
