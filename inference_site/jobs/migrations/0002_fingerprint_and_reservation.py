from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0001_initial")]

    # Nullable columns are added in place. Any other would have SQLite copy the table.
    operations = [
        migrations.AddField("request", "fingerprint", models.CharField(max_length=64, null=True)),
        migrations.AddField("request", "reserved_tokens", models.BigIntegerField(null=True)),
        migrations.AddField("request", "packed_inputs", models.BinaryField(null=True)),
    ]
