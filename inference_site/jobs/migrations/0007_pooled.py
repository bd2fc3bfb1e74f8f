from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0006_stored_chats")]

    operations = [migrations.AddField("request", "pooled", models.BinaryField(null=True))]
