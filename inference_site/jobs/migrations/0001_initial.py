import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import inference_site.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("accounts", "0001_initial"),
        ("batches", "0001_initial"),
        ("registry", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Request",
            fields=[
                ("id", models.CharField(max_length=48, primary_key=True, serialize=False)),
                ("kind", models.CharField(choices=[("chat", "Chat"), ("completion", "Completion")], max_length=16)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="queued",
                        max_length=16,
                    ),
                ),
                ("model_name", models.CharField(max_length=1024, verbose_name="model")),
                ("line", models.IntegerField(null=True)),
                ("custom_id", inference_site.fields.JSONText(editable=False, null=True)),
                ("checkpoint", models.TextField(blank=True)),
                ("stream", models.BooleanField(default=False)),
                ("background", models.BooleanField(default=False)),
                ("store", models.BooleanField(default=True)),
                ("has_media", models.BooleanField(default=False)),
                ("erased", models.BooleanField(default=False)),
                ("idempotency_key", models.CharField(max_length=64, null=True)),
                ("listener", models.CharField(blank=True, max_length=32)),
                ("attempt", models.IntegerField(default=0, verbose_name="attempts")),
                ("cancel_requested", models.BooleanField(default=False)),
                ("engine_deaths", models.IntegerField(default=0)),
                ("crashes", models.IntegerField(default=0)),
                ("suspect", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="created")),
                ("queued_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(null=True, verbose_name="started")),
                ("first_token_at", models.DateTimeField(null=True, verbose_name="first token")),
                ("finished_at", models.DateTimeField(null=True, verbose_name="finished")),
                ("prompt_tokens", models.IntegerField(default=0)),
                ("cached_tokens", models.IntegerField(default=0)),
                ("completion_tokens", models.IntegerField(default=0)),
                ("reasoning_tokens", models.IntegerField(default=0)),
                ("finish_reason", models.CharField(blank=True, max_length=16)),
                ("error", inference_site.fields.JSONText(editable=False, null=True)),
                ("ignored_fields", inference_site.fields.JSONText(editable=False, null=True)),
                ("body", inference_site.fields.JSONText(editable=False, null=True)),
                ("inputs", inference_site.fields.JSONText(editable=False, null=True)),
                ("output", inference_site.fields.JSONText(editable=False, null=True)),
                (
                    "batch",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="rows",
                        to="batches.batch",
                    ),
                ),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="requests",
                        to="accounts.apikey",
                    ),
                ),
                (
                    "model",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="requests",
                        to="registry.servedmodel",
                    ),
                ),
                (
                    "replica",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="registry.replica",
                    ),
                ),
            ],
            options={
                "permissions": [("read_content", "Can read prompts and answers")],
                "indexes": [
                    models.Index(fields=["status", "batch", "model", "queued_at"], name="request_by_status"),
                    models.Index(
                        fields=["created_at", "status", "finish_reason", "model", "key", "batch"],
                        name="request_by_time",
                    ),
                    models.Index(fields=["key", "created_at"], name="request_by_key"),
                    models.Index(
                        condition=models.Q(("suspect", True)), fields=["model", "crashes"], name="request_on_trial"
                    ),
                    models.Index(
                        condition=models.Q(("batch", None), ("erased", False), ("store", False)),
                        fields=["finished_at"],
                        name="request_to_erase",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("idempotency_key__isnull", False)),
                        fields=("key", "idempotency_key"),
                        name="request_once",
                    ),
                    models.UniqueConstraint(
                        condition=models.Q(("batch__isnull", False)), fields=("batch", "line"), name="row_once"
                    ),
                ],
            },
        ),
    ]
