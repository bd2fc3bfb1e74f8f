from typing import Any

from django.db import migrations, models
from django.db.models import F


def count_cancelled_rows(apps: Any, schema_editor: Any) -> None:
    """Takes the cancelled rows of the batches that have ended out of their failed ones."""
    batches, rows = (apps.get_model(*name).objects for name in (("batches", "Batch"), ("jobs", "Request")))
    for pk in list(batches.filter(finished_at__isnull=False, failed__gt=0).values_list("pk", flat=True)):
        count = rows.filter(status="cancelled", batch=pk).count()
        batches.filter(pk=pk).update(cancelled=count, failed=F("failed") - count)


class Migration(migrations.Migration):
    dependencies = [("batches", "0002_store"), ("jobs", "0007_pooled")]

    operations = [
        migrations.AddField("batch", "cancelled", models.IntegerField(default=0)),
        migrations.AddField(
            "batch", "retry_of", models.OneToOneField("batches.batch", models.SET_NULL, null=True, related_name="retry")
        ),
        migrations.RunPython(count_cancelled_rows, migrations.RunPython.noop),
    ]
