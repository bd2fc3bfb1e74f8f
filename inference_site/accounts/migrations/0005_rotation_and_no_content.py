import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0004_teams"),
    ]

    operations = [
        migrations.AddField(
            model_name="apikey",
            name="store_no_content",
            field=models.BooleanField(
                default=False,
                help_text="From now on, its prompts, answers and files are erased once they are delivered.",
            ),
        ),
        migrations.CreateModel(
            name="RetiredSecret",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("works_until", models.DateTimeField()),
                (
                    "key",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="retired_secrets",
                        to="accounts.apikey",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
