from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0004_drop_old_inputs")]

    operations = [
        migrations.RemoveIndex("request", "request_by_status"),
        migrations.RunSQL(  # on SQLite, `AddField` would copy the whole table
            "ALTER TABLE jobs_request ADD COLUMN priority integer DEFAULT 0 NOT NULL",
            "ALTER TABLE jobs_request DROP COLUMN priority",
            state_operations=[migrations.AddField("request", "priority", models.IntegerField(default=0))],
        ),
        migrations.AddIndex(
            "request",
            models.Index(name="request_by_status", fields=["status", "batch", "model", "priority", "queued_at"]),
        ),
    ]
