from django.db import migrations, models

import inference_site.fields
import inference_site.registry.aliases
import inference_site.registry.prices


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0005_gguf_sources"),
    ]

    operations = [
        migrations.CreateModel(
            name="Alias",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(help_text="What apps send as “model”.", max_length=1024, unique=True)),
                ("model", models.CharField(help_text="It answers, unless it is down.", max_length=1024)),
                (
                    "fallback",
                    models.CharField(
                        blank=True,
                        help_text="It answers while the model is stopped, failing or loading.",
                        max_length=1024,
                    ),
                ),
                (
                    "candidate",
                    models.CharField(
                        blank=True, help_text="It answers a share of the requests, drawn at random.", max_length=1024
                    ),
                ),
                (
                    "candidate_share",
                    models.FloatField(
                        default=0,
                        help_text="From 0 to 1: 0.1 is one request in ten.",
                        validators=[inference_site.registry.aliases.check_share],
                        verbose_name="candidate's share",
                    ),
                ),
                ("previous", inference_site.fields.JSONText(editable=False, null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True, verbose_name="created")),
                ("updated_at", models.DateTimeField(auto_now=True, verbose_name="updated")),
            ],
            options={
                "verbose_name_plural": "aliases",
                "ordering": ["name"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Rename",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("model_id", models.BigIntegerField()),
                ("old", models.CharField(max_length=1024)),
                ("new", models.CharField(max_length=1024)),
                ("settled", models.BooleanField(default=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="cached_price",
            field=models.FloatField(
                blank=True,
                help_text="Of a million prompt tokens that come from the cache. Empty is the input price.",
                null=True,
                validators=[inference_site.registry.prices.check_price],
            ),
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="input_price",
            field=models.FloatField(
                blank=True,
                help_text="Of a million prompt tokens. Empty is free.",
                null=True,
                validators=[inference_site.registry.prices.check_price],
            ),
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="output_price",
            field=models.FloatField(
                blank=True,
                help_text="Of a million generated tokens, thinking included. Empty is free.",
                null=True,
                validators=[inference_site.registry.prices.check_price],
            ),
        ),
    ]
