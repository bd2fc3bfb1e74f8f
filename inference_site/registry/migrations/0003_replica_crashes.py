from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("registry", "0002_working_settings")]

    operations = [
        migrations.AddField("Replica", "crashes", models.IntegerField(default=0)),
        migrations.AddField("Replica", "ready_at", models.DateTimeField(null=True)),
    ]
