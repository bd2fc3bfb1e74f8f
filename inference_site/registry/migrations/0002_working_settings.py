"""Moves the engine settings from a column each into one JSON column, and records the settings that last worked."""

from typing import Any

from django.db import migrations, models

from inference_site.fields import JSONText

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
EMPTY_AS_TEXT = ("revision", "quantization", "chat_template")
CHOICES = ("dtype", "device", "kernels", "load_format", "kv_cache_dtype", "enable_prefix_caching", "enforce_eager")
SIZES = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "gpu_memory_utilization")
COLUMNS = (*EMPTY_AS_TEXT, *CHOICES, *SIZES, "speculative_config", "limit_mm_per_prompt")


def move_settings(apps: Any, schema_editor: Any) -> None:
    """Fills `engine_settings`, and gives each model the settings and commit of its last replica that became ready."""
    served = apps.get_model("registry", "ServedModel")
    for model in served.objects.all():
        changed = [name for name in COLUMNS if getattr(model, name) != getattr(served(), name)]
        model.engine_settings = {name: getattr(model, name) for name in changed}
        if replica := model.replicas.filter(info__isnull=False).order_by("-pk").first():
            settings = {name: replica.config[name] for name in COLUMNS}
            settings |= {name: settings[name] or "" for name in EMPTY_AS_TEXT}
            settings |= {name: replica.sampling_defaults.get(name) for name in SAMPLING}
            model.working = {
                "settings": {**settings, "source": replica.config["model"]},
                "commit": replica.info["revision"] or "",
                "serve_flags": model.serve_flags or [],
            }
        model.save(update_fields=["engine_settings", "working"])


class Migration(migrations.Migration):
    dependencies = [("registry", "0001_initial")]

    operations = [
        migrations.AddField("check", "only_on", models.CharField(blank=True, max_length=300)),
        migrations.AddField("check", "with_weights", models.BooleanField(default=False)),
        migrations.AddField("replica", "number", models.IntegerField(default=0)),
        migrations.AddField("replica", "ram_bytes", models.BigIntegerField("RAM bytes", default=0)),
        migrations.AddField("replica", "wanted_bytes", models.BigIntegerField(default=0)),
        migrations.AddField("replica", "pid", models.IntegerField(null=True)),
        migrations.AddField("replica", "stage", models.CharField(blank=True, max_length=200)),
        migrations.AddField("servedmodel", "engine_settings", JSONText(default=dict)),
        migrations.AddField("servedmodel", "working", JSONText()),
        migrations.AddField("servedmodel", "wants_newest", models.BooleanField(default=False, editable=False)),
        migrations.AddField("servedmodel", "reverted", JSONText()),
        migrations.RunPython(move_settings),
        *(migrations.RemoveField("servedmodel", name) for name in COLUMNS),
    ]
