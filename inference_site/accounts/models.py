"""API keys. Only a digest is stored, so a key can be shown once and never again."""

import hashlib
import secrets

from django.db import models


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class ApiKey(models.Model):
    name = models.CharField(max_length=100, help_text="Who or what uses it.")
    operator = models.BooleanField(default=False, help_text="Marks a key that is trusted to manage the service.")
    revoked = models.BooleanField(default=False, help_text="A revoked key is refused. Its requests are kept.")
    first = models.BooleanField(default=False, editable=False)  # the one that INFERENCE_API_KEY sets
    prefix = models.CharField(max_length=8, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField("created", auto_now_add=True)

    class Meta:
        verbose_name = "API key"

    def __str__(self) -> str:
        return self.name

    @classmethod
    def find(cls, secret: str) -> "ApiKey | None":
        return cls.objects.filter(digest=digest(secret), revoked=False).first()

    def issue(self, secret: str | None = None) -> str:
        """Save the key with this secret or a new one, and return the secret."""
        secret = secret or f"sk-{secrets.token_hex(24)}"
        self.prefix = secret[:8] if len(secret) >= 32 else ""  # eight characters would give a short one away
        self.digest = digest(secret)
        self.save()
        return secret
