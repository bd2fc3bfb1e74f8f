from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(help_text="Who or what uses it.", max_length=100)),
                (
                    "operator",
                    models.BooleanField(default=False, help_text="Marks a key that is trusted to manage the service."),
                ),
                (
                    "revoked",
                    models.BooleanField(default=False, help_text="A revoked key is refused. Its requests are kept."),
                ),
                ("first", models.BooleanField(default=False, editable=False)),
                ("prefix", models.CharField(editable=False, max_length=8)),
                ("digest", models.CharField(editable=False, max_length=64, unique=True)),
                ("created_at", models.DateTimeField(auto_now_add=True, verbose_name="created")),
            ],
            options={
                "verbose_name": "API key",
            },
        ),
    ]
