import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import inference_site.batches.models
import inference_site.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("accounts", "0001_initial"),
        ("files", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Batch",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=inference_site.batches.models.new_batch_id,
                        max_length=48,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("validating", "Validating"),
                            ("in_progress", "In Progress"),
                            ("finalizing", "Finalizing"),
                            ("cancelling", "Cancelling"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                            ("expired", "Expired"),
                        ],
                        default="validating",
                        max_length=16,
                    ),
                ),
                ("endpoint", models.CharField(max_length=64)),
                ("completion_window", models.CharField(max_length=16)),
                ("model_name", models.CharField(blank=True, max_length=1024, verbose_name="model")),
                ("metadata", inference_site.fields.JSONText(editable=False, null=True)),
                ("errors", inference_site.fields.JSONText(editable=False, null=True)),
                ("input_file_id", models.CharField(max_length=48)),
                ("output_file_id", models.CharField(max_length=48, null=True)),
                ("error_file_id", models.CharField(max_length=48, null=True)),
                ("output_life_seconds", models.IntegerField(null=True)),
                ("total", models.IntegerField(default=0, verbose_name="rows")),
                ("completed", models.IntegerField(default=0)),
                ("failed", models.IntegerField(default=0)),
                ("prompt_tokens", models.BigIntegerField(default=0)),
                ("cached_tokens", models.BigIntegerField(default=0)),
                ("completion_tokens", models.BigIntegerField(default=0)),
                ("reasoning_tokens", models.BigIntegerField(default=0)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="created")),
                ("expires_at", models.DateTimeField(verbose_name="expires")),
                ("in_progress_at", models.DateTimeField(null=True, verbose_name="started")),
                ("finalizing_at", models.DateTimeField(null=True)),
                ("cancelling_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True, verbose_name="finished")),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="batches",
                        to="accounts.apikey",
                    ),
                ),
                (
                    "source",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.PROTECT, related_name="readers", to="files.file"
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "batches",
                "indexes": [
                    models.Index(fields=["status"], name="batch_by_status"),
                    models.Index(fields=["key", "created_at"], name="batch_by_key"),
                    models.Index(fields=["finished_at"], name="batch_by_end"),
                ],
            },
        ),
    ]
