"""API keys and their teams. Only a digest of a secret is stored, so it can be shown once and never again."""

import hashlib
import secrets
from datetime import datetime
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models, transaction
from django.db.models import Q
from django.utils import timezone

from inference_site.common.errors import ApiError, Failure
from inference_site.db.compiled import compiled

LIMITS = ("requests_per_minute", "tokens_per_minute", "concurrent_requests", "monthly_tokens")
SEALED = "sealed:"  # begins the digest of a key that has neither a secret nor an owner
NOT_ALLOWED = Failure(
    403, "model_not_allowed", "This key may not use that model. GET /v1/models lists its own.", "model"
)


def digest(secret: str) -> str:
    """Returns the SHA-256 of a text, in hex."""
    return hashlib.sha256(secret.encode()).hexdigest()


def _limit(name: str, most: int, help_text: str) -> "models.BigIntegerField[int | None, int | None]":
    validators: list[Any] = [MinValueValidator(1), MaxValueValidator(most)]
    return models.BigIntegerField(name, null=True, blank=True, validators=validators, help_text=help_text)


def refuse_past_expiry(moment: datetime | None, present: datetime | None) -> None:
    """Raises `ValidationError` for an expiry that has passed, unless it is the key's `present` one."""
    if moment and moment <= timezone.now() and moment not in (present, present and present.replace(microsecond=0)):
        raise ValidationError("That time has passed, in UTC. To stop a key now, revoke it.")


class TeamQuerySet(models.QuerySet["Team"]):
    """Finds teams by their state."""

    def current(self) -> "TeamQuerySet":
        return self.filter(deleted=False)


class Team(models.Model):
    """Keys that share a budget, and one turn at the models."""

    name = models.CharField(max_length=100)
    monthly_tokens = _limit("tokens a month", 10**15, "One budget for all its keys, for each calendar month in UTC.")
    deleted = models.BooleanField(default=False, editable=False)  # the row stays, since its usage names it
    created_at = models.DateTimeField("created", auto_now_add=True)

    objects = TeamQuerySet.as_manager()

    class Meta:
        ordering = ["name"]
        default_permissions = ()  # those for keys cover it
        constraints = [models.UniqueConstraint(name="team_name_once", fields=["name"], condition=Q(deleted=False))]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if not self.name.isprintable():
            raise ValidationError({"name": "name must be printable text."})
        if Team.objects.current().filter(name=self.name).exclude(pk=self.pk).exists():
            raise ValidationError({"name": f"There is already a team named {self.name}."})

    @transaction.atomic
    def remove(self) -> None:
        """Deletes it, and keeps its usage. Raises `ApiError` while that would free a key from its budget."""
        if count := self.keys.filter(revoked=False).count():
            message = f"The team {self.name} still has keys ({count}). Move or revoke them first."
            raise ApiError(Failure(409, "team_in_use", message))
        self.keys.update(team=None)
        Team.objects.filter(pk=self.pk).update(deleted=True)


class ApiKeyQuerySet(models.QuerySet["ApiKey"]):
    """Finds keys by their state."""

    def usable(self, now: datetime | None = None) -> "ApiKeyQuerySet":
        """Returns the keys whose `state` is "active"."""
        unexpired = Q(expires_at=None) | Q(expires_at__gt=now or timezone.now())
        return self.filter(unexpired, Q(owner=None) | Q(owner__is_active=True), revoked=False)

    def budgeted(self) -> "ApiKeyQuerySet":
        """Returns the keys that have a budget, of their own or of their team."""
        return self.filter(Q(monthly_tokens__isnull=False) | Q(team__monthly_tokens__isnull=False))

    def given(self, *secrets: str) -> "ApiKeyQuerySet":
        """Returns the keys that have one of these secrets, or had it until they were rotated."""
        digests = [digest(secret) for secret in secrets]
        return self.filter(
            Q(digest__in=digests) | Q(pk__in=RetiredSecret.objects.filter(digest__in=digests).values("key"))
        )


class ApiKey(models.Model):
    """A client's credential, with what it may do and its limits. Requests, files and batches belong to one."""

    name = models.CharField(max_length=100, help_text="Who or what uses it.")
    team = models.ForeignKey(
        Team,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="keys",
        limit_choices_to={"deleted": False},
        help_text="A team's keys share its budget, and one turn at the models.",
    )
    operator = models.BooleanField(default=False, help_text="It may also manage models and keys, and read /metrics.")
    metrics_only = models.BooleanField(default=False, help_text="It may read /metrics, and do nothing else.")
    store_no_content = models.BooleanField(
        default=False, help_text="From now on, its prompts, answers and files are erased once they are delivered."
    )
    revoked = models.BooleanField(default=False, help_text="A revoked key is refused. Its requests are kept.")
    expires_at = models.DateTimeField("expires", null=True, blank=True, help_text="In UTC. Empty is never.")
    allowed_models = models.JSONField(default=list, blank=True, help_text="The names of its models. None means all.")
    requests_per_minute = _limit("requests a minute", 10**6, "They may come in one burst.")
    tokens_per_minute = _limit("tokens a minute", 10**12, "Of prompts and answers, counted as each request ends.")
    concurrent_requests = _limit("requests at once", 10**6, "Queued or running.")
    monthly_tokens = _limit("tokens a month", 10**15, "A budget for each calendar month in UTC, batches included.")
    refilled_at = models.DateTimeField(default=timezone.now, editable=False)  # when its request bucket is full
    # Set on the key that a console user's own work runs under.
    owner = models.OneToOneField(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, editable=False)
    # Rotating a key opens its requests. So an operator key may rotate others only if whoever made it one could.
    rotates_others = models.BooleanField(default=True, editable=False)
    first = models.BooleanField(default=False, editable=False)  # the one that INFERENCE_API_KEY sets
    # True for a key that `--api-key` lists, and False for one that was revoked because the flag no longer does.
    listed = models.BooleanField(null=True, editable=False)
    prefix = models.CharField(max_length=8, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField("created", auto_now_add=True)

    objects = ApiKeyQuerySet.as_manager()

    class Meta:
        verbose_name = "API key"

    def __str__(self) -> str:
        return f"{self.name} ({self.mark})" if self.mark else self.name

    @property
    def mark(self) -> str:
        """What tells it from another key of the same name. A console user's key needs none."""
        return f"{self.prefix}…" if self.prefix else "" if self.owner_id else f"no. {self.pk}"

    @property
    def has_secret(self) -> bool:
        """False for the keys that the console's own work runs under, which no one may call the API with."""
        return not (self.owner_id or self.digest.startswith(SEALED))

    def clean(self) -> None:
        if self.metrics_only and self.operator:
            raise ValidationError({"metrics_only": "A key can be for metrics alone or an operator's, but not both."})

    @classmethod
    def find(cls, secret: str) -> "ApiKey | None":
        """Returns the active key that has this secret, or whose rotation has left it working."""
        arguments = digest(secret), timezone.now()
        return _usable_key(*arguments).first() or _rotated_key(*arguments).first()

    @classmethod
    def rename_allowed(cls, old: str, new: str) -> None:
        """Gives the keys that are restricted to a model or an alias its new name."""
        for pk, names in cls.objects.exclude(allowed_models=[]).select_for_update().values_list("pk", "allowed_models"):
            if old in names:
                cls.objects.filter(pk=pk).update(allowed_models=sorted({*names} - {old} | {new}))

    @property
    def state(self) -> str:
        """One of "active", "revoked", "expired" and, if its owner's account is switched off, "deactivated"."""
        if self.revoked:
            return "revoked"
        if self.expires_at is not None and self.expires_at <= timezone.now():
            return "expired"
        return "deactivated" if self.owner and not self.owner.is_active else "active"

    @property
    def stores_content(self) -> bool:
        return not (self.store_no_content or settings.STORE_NO_CONTENT)

    @property
    def old_secret_works_until(self) -> datetime | None:
        """When the overlap of its last rotation ends, or None if it has ended."""
        now = timezone.now()
        return max((old.works_until for old in self.retired_secrets.all() if old.works_until > now), default=None)

    def require_inference(self) -> None:
        """Raises `ApiError` unless requests may run under this key. The console starts some without calling `/v1`."""
        if (state := "for metrics alone" if self.metrics_only else self.state) != "active":
            raise ApiError(Failure(403, "key_inactive", f"The key “{self.name}” is {state}, so it can't run anything."))

    def may_use(self, model_name: str) -> bool:
        return not self.allowed_models or model_name in self.allowed_models

    def issue(self, secret: str | None = None) -> str:
        """Saves the key with this secret or a new one, and returns the secret."""
        secret = secret or f"sk-{secrets.token_hex(24)}"
        self.prefix = secret[:8] if len(secret) >= 32 else ""  # eight characters would give a short one away
        self.digest = digest(secret)
        self.save()
        return secret


class RetiredSecret(models.Model):
    """A secret that a rotation has replaced. It is remembered, so that a variable or a flag can't bring it back."""

    key = models.ForeignKey(ApiKey, models.CASCADE, related_name="retired_secrets")
    digest = models.CharField(max_length=64, unique=True)
    works_until = models.DateTimeField()

    class Meta:
        default_permissions = ()


@compiled
def _rotated_key(secret_digest: str, now: datetime) -> ApiKeyQuerySet:
    return ApiKey.objects.usable(now).filter(
        retired_secrets__digest=secret_digest, retired_secrets__works_until__gt=now
    )


@compiled
def _usable_key(secret_digest: str, now: datetime) -> ApiKeyQuerySet:
    return ApiKey.objects.usable(now).filter(digest=secret_digest)


class LoginAttempt(models.Model):
    """A console login that failed, or whose password is being checked."""

    address = models.CharField(max_length=64, db_index=True)
    name = models.CharField(max_length=64)  # a digest, since people type passwords there by mistake
    at = models.DateTimeField(default=timezone.now, db_index=True)

    class Meta:
        default_permissions = ()


class AppliedPassword(models.Model):
    """The last value of INFERENCE_ADMIN_PASSWORD, so that a start can tell whether it has changed. There is one row."""

    encoded = models.CharField(max_length=128)  # salted and stretched, as a user's is. Empty if it was never set

    class Meta:
        default_permissions = ()
