import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import inference_site.files.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("accounts", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="File",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=inference_site.files.models.new_file_id,
                        max_length=48,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "purpose",
                    models.CharField(
                        choices=[
                            ("batch", "Batch"),
                            ("vision", "Vision"),
                            ("user_data", "User Data"),
                            ("batch_output", "Batch Output"),
                        ],
                        max_length=16,
                    ),
                ),
                ("filename", models.CharField(max_length=255)),
                ("size", models.BigIntegerField()),
                ("digest", models.CharField(max_length=64)),
                ("is_picture", models.BooleanField(default=False)),
                ("listed", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="created")),
                ("expires_at", models.DateTimeField(null=True)),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="files",
                        to="accounts.apikey",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["key", "created_at"], name="file_by_key"),
                    models.Index(fields=["expires_at", "created_at"], name="file_by_expiry"),
                ],
            },
        ),
    ]
