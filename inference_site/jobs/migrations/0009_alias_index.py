from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0005_rotation_and_no_content"),
        ("batches", "0002_store"),
        ("jobs", "0008_alias_prices_team"),
        ("registry", "0006_aliases_and_prices"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("alias__isnull", False)),
                fields=["status", "model", "alias"],
                name="request_by_alias",
            ),
        ),
    ]
