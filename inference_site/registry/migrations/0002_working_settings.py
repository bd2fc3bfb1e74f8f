from typing import Any

from django.db import migrations, models

import inference_site.fields

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
EMPTY_AS_TEXT = ("revision", "quantization", "chat_template")


def keep_what_last_worked(apps: Any, schema_editor: Any) -> None:
    """Gives each model the settings and the hub commit of its last replica that became ready."""
    served = apps.get_model("registry", "ServedModel").objects
    for model in served.all():
        if replica := model.replicas.filter(info__isnull=False).order_by("-pk").first():
            settings = {name: value for name, value in replica.config.items() if hasattr(model, name)}
            settings |= {name: settings[name] or "" for name in EMPTY_AS_TEXT}
            settings |= {name: replica.sampling_defaults.get(name) for name in SAMPLING}
            working = {
                "settings": {**settings, "source": replica.config["model"]},
                "commit": replica.info["revision"] or "",
                "serve_flags": model.serve_flags or [],
            }
            served.filter(pk=model.pk).update(working=working)


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="check",
            name="only_on",
            field=models.CharField(blank=True, max_length=300),
        ),
        migrations.AddField(
            model_name="replica",
            name="number",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="replica",
            name="ram_bytes",
            field=models.BigIntegerField(default=0, verbose_name="RAM bytes"),
        ),
        migrations.AddField(
            model_name="replica",
            name="stage",
            field=models.CharField(blank=True, max_length=200),
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="reverted",
            field=inference_site.fields.JSONText(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="wants_newest",
            field=models.BooleanField(default=False, editable=False),
        ),
        migrations.AddField(
            model_name="servedmodel",
            name="working",
            field=inference_site.fields.JSONText(editable=False, null=True),
        ),
        migrations.AddField(model_name="replica", name="wanted_bytes", field=models.BigIntegerField(default=0)),
        migrations.AddField(model_name="replica", name="pid", field=models.IntegerField(null=True)),
        migrations.AlterField(
            model_name="servedmodel",
            name="max_model_len",
            field=models.BigIntegerField(
                blank=True,
                help_text="Tokens of prompt and answer together. Empty is the model's own, or the longest that fits.",
                null=True,
                verbose_name="context length",
            ),
        ),
        migrations.AddField(model_name="check", name="with_weights", field=models.BooleanField(default=False)),
        migrations.RunPython(keep_what_last_worked, migrations.RunPython.noop),
    ]
