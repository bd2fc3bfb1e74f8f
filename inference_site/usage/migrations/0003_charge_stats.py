from django.db import migrations

import inference_site.fields


class Migration(migrations.Migration):
    dependencies = [("usage", "0002_usage_bucket")]

    operations = [
        migrations.RemoveField("Charge", "first_token_seconds"),
        migrations.RemoveField("Charge", "per_token_seconds"),
        migrations.AddField("Charge", "stats", inference_site.fields.JSONText(editable=False, null=True)),
    ]
