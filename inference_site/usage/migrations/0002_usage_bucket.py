"""Renames a model and keeps its table. Django renames its content type too, and it has no permissions."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("usage", "0001_initial")]

    operations = [
        migrations.AlterModelTable("Stretch", "usage_stretch"),
        migrations.RenameModel("Stretch", "UsageBucket"),
        migrations.RenameField("UsageBucket", "tally", "stats"),
    ]
