from typing import Any

from django.db import migrations

ROWS = 500


def name_calls(apps: Any, schema_editor: Any) -> None:
    """Gives the finish reason "tool_calls" to the requests whose first choice stopped after a call."""
    rows = apps.get_model("jobs", "Request").objects
    ids = list(rows.filter(finish_reason="stop", output__contains='"calls":[{').values_list("pk", flat=True))
    for start in range(0, len(ids), ROWS):
        outputs = rows.filter(pk__in=ids[start : start + ROWS]).values_list("pk", "output")
        rows.filter(pk__in=[pk for pk, output in outputs if output[0].get("calls")]).update(finish_reason="tool_calls")


class Migration(migrations.Migration):
    dependencies = [("jobs", "0009_alias_index")]

    operations = [migrations.RunPython(name_calls, migrations.RunPython.noop)]
