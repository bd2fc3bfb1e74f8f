from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0001_initial")]

    # SQLite makes each of these changes in place. A new column that isn't nullable would have it copy the table.
    operations = [
        migrations.AddField("request", "fingerprint", models.CharField(max_length=64, null=True)),
        migrations.AddField("request", "reserved_tokens", models.BigIntegerField(null=True)),
        migrations.AddField("request", "spec", models.BinaryField(null=True)),
        migrations.AddField("request", "new_inputs", models.BinaryField(null=True)),
        migrations.AlterField("request", "kind", models.CharField(max_length=16)),
        migrations.RemoveIndex("request", "request_on_trial"),
        migrations.RenameField("request", "suspect", "quarantined"),
        migrations.AddIndex(
            "request",
            models.Index(name="request_quarantined", fields=["model", "crashes"], condition=models.Q(quarantined=True)),
        ),
    ]
