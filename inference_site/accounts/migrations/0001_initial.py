import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="LoginAttempt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("address", models.CharField(db_index=True, max_length=64)),
                ("name", models.CharField(max_length=64)),
                ("at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(help_text="Who or what uses it.", max_length=100)),
                (
                    "operator",
                    models.BooleanField(
                        default=False, help_text="It may also manage models and keys, and read /metrics."
                    ),
                ),
                (
                    "revoked",
                    models.BooleanField(default=False, help_text="A revoked key is refused. Its requests are kept."),
                ),
                (
                    "expires_at",
                    models.DateTimeField(
                        blank=True, help_text="In UTC. Empty is never.", null=True, verbose_name="expires"
                    ),
                ),
                (
                    "allowed_models",
                    models.JSONField(blank=True, default=list, help_text="The names of its models. None means all."),
                ),
                (
                    "requests_per_minute",
                    models.BigIntegerField(
                        blank=True,
                        help_text="They may come in one burst.",
                        null=True,
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(1000000),
                        ],
                        verbose_name="requests a minute",
                    ),
                ),
                (
                    "tokens_per_minute",
                    models.BigIntegerField(
                        blank=True,
                        help_text="Of prompts and answers, counted as each request ends.",
                        null=True,
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(1000000000000),
                        ],
                        verbose_name="tokens a minute",
                    ),
                ),
                (
                    "concurrent_requests",
                    models.BigIntegerField(
                        blank=True,
                        help_text="Queued or running.",
                        null=True,
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(1000000),
                        ],
                        verbose_name="requests at once",
                    ),
                ),
                (
                    "monthly_tokens",
                    models.BigIntegerField(
                        blank=True,
                        help_text="A budget for each calendar month in UTC, batches included.",
                        null=True,
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(1000000000000000),
                        ],
                        verbose_name="tokens a month",
                    ),
                ),
                ("refilled_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("first", models.BooleanField(default=False, editable=False)),
                ("prefix", models.CharField(editable=False, max_length=8)),
                ("digest", models.CharField(editable=False, max_length=64, unique=True)),
                ("created_at", models.DateTimeField(auto_now_add=True, verbose_name="created")),
                (
                    "owner",
                    models.OneToOneField(
                        editable=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name": "API key",
            },
        ),
    ]
