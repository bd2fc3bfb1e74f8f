import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0003_listed_keys"),
        ("batches", "0001_initial"),
        ("jobs", "0005_priority"),
        ("registry", "0004_other_names"),
    ]

    operations = [
        migrations.CreateModel(
            name="Label",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=32)),
                ("created_at", models.DateTimeField()),
            ],
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("batch", None), ("kind", "chat"), ("status", "completed"), ("store", True)),
                fields=["key", "created_at", "id"],
                name="chat_by_key",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("batch", None), ("kind", "chat"), ("status", "completed"), ("store", True)),
                fields=["key", "model", "created_at", "id"],
                name="chat_by_model",
            ),
        ),
        migrations.AddField(
            model_name="label",
            name="key",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="accounts.apikey",
            ),
        ),
        migrations.AddField(
            model_name="label",
            name="request",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="labels", to="jobs.request"
            ),
        ),
        migrations.AddIndex(
            model_name="label",
            index=models.Index(fields=["key", "digest", "created_at", "request"], name="label_by_time"),
        ),
    ]
