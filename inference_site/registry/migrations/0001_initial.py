import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import inference_site.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Check",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("config", inference_site.fields.JSONText(editable=False, null=True)),
                ("node", models.CharField(blank=True, max_length=300)),
                ("findings", inference_site.fields.JSONText(editable=False, null=True)),
                ("problem", models.TextField(blank=True)),
                ("asked_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Node",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=300, unique=True)),
                ("cores", models.IntegerField()),
                ("memories", inference_site.fields.JSONText(editable=False, null=True)),
                ("heard_at", models.DateTimeField()),
            ],
            options={
                "ordering": ["name"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ServedModel",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "source",
                    models.CharField(
                        help_text="A Hugging Face id, as in Qwen/Qwen3-0.6B, or a folder on the nodes.",
                        max_length=1024,
                        verbose_name="hub id or folder",
                    ),
                ),
                (
                    "revision",
                    models.CharField(
                        blank=True, help_text="A branch, tag or commit on the hub. Empty is main.", max_length=255
                    ),
                ),
                (
                    "dtype",
                    models.CharField(
                        choices=[
                            ("auto", "auto"),
                            ("bfloat16", "bfloat16"),
                            ("float16", "float16"),
                            ("half", "half"),
                            ("float32", "float32"),
                            ("float", "float"),
                        ],
                        default="auto",
                        help_text="How weights are kept. “auto” is as the checkpoint has them.",
                        max_length=16,
                    ),
                ),
                (
                    "quantization",
                    models.CharField(
                        blank=True,
                        choices=[("int8", "int8")],
                        help_text="“int8” takes less memory and gives faster tokens, with slightly different logprobs.",
                        max_length=16,
                    ),
                ),
                (
                    "device",
                    models.CharField(
                        choices=[("auto", "auto"), ("cpu", "cpu"), ("cuda", "cuda")],
                        default="auto",
                        help_text="“auto” is a GPU when the node has one.",
                        max_length=16,
                    ),
                ),
                (
                    "kernels",
                    models.CharField(
                        choices=[("auto", "auto"), ("reference", "reference")],
                        default="auto",
                        help_text="“reference” is plain torch: slow, for ruling our kernels out.",
                        max_length=16,
                    ),
                ),
                (
                    "load_format",
                    models.CharField(
                        choices=[("auto", "auto"), ("safetensors", "safetensors"), ("dummy", "dummy")],
                        default="auto",
                        help_text="“dummy” gives random weights, for measuring speed without a download.",
                        max_length=16,
                    ),
                ),
                (
                    "max_model_len",
                    models.BigIntegerField(
                        blank=True,
                        help_text="Tokens of prompt and answer together. Empty is the model's own.",
                        null=True,
                        verbose_name="context length",
                    ),
                ),
                (
                    "max_num_seqs",
                    models.BigIntegerField(
                        blank=True,
                        help_text="More serves more callers, each more slowly. Empty is 64, or 256 on a GPU.",
                        null=True,
                        verbose_name="sequences at once",
                    ),
                ),
                (
                    "max_num_batched_tokens",
                    models.BigIntegerField(
                        blank=True,
                        help_text="Fewer keeps streams smooth while prompts are read. Empty goes by the device.",
                        null=True,
                        verbose_name="tokens per step",
                    ),
                ),
                (
                    "kv_cache_memory_bytes",
                    models.BigIntegerField(
                        blank=True,
                        help_text="It must hold one whole context. Empty goes by the free memory.",
                        null=True,
                        verbose_name="KV cache bytes",
                    ),
                ),
                (
                    "kv_cache_dtype",
                    models.CharField(
                        choices=[("auto", "auto"), ("float16", "float16")],
                        default="auto",
                        help_text="On a CPU, “float16” holds twice the tokens, with slightly different logprobs.",
                        max_length=16,
                        verbose_name="KV cache dtype",
                    ),
                ),
                (
                    "gpu_memory_utilization",
                    models.FloatField(
                        blank=True,
                        help_text="Of one card, up to 1. Empty goes by the model's size.",
                        null=True,
                        verbose_name="GPU memory share",
                    ),
                ),
                (
                    "enable_prefix_caching",
                    models.BooleanField(
                        default=True,
                        help_text="Reuse the computed start of a key's earlier prompts.",
                        verbose_name="prefix caching",
                    ),
                ),
                ("enforce_eager", models.BooleanField(default=False, help_text="Never use CUDA graphs.")),
                (
                    "speculative_config",
                    models.JSONField(
                        blank=True,
                        help_text='Faster when answers quote their prompts. As in {"method": "ngram", "num_speculative_tokens": 5}.',
                        null=True,
                        verbose_name="speculation",
                    ),
                ),
                (
                    "limit_mm_per_prompt",
                    models.JSONField(
                        blank=True,
                        help_text='As in {"image": 1, "video": 0}. Empty is its own.',
                        null=True,
                        verbose_name="media per prompt",
                    ),
                ),
                ("chat_template", models.TextField(blank=True, help_text="Jinja, in place of the checkpoint's own.")),
                (
                    "temperature",
                    models.FloatField(
                        blank=True, help_text="From 0, which always takes the likeliest token, to 2.", null=True
                    ),
                ),
                (
                    "top_p",
                    models.FloatField(
                        blank=True,
                        help_text="Sample only from the likeliest tokens that add up to this share, from 0 to 1.",
                        null=True,
                    ),
                ),
                (
                    "top_k",
                    models.IntegerField(
                        blank=True, help_text="Sample only from this many tokens. 0 keeps all.", null=True
                    ),
                ),
                (
                    "min_p",
                    models.FloatField(
                        blank=True,
                        help_text="Drop tokens less likely than this share of the likeliest, from 0 to 1.",
                        null=True,
                    ),
                ),
                (
                    "repetition_penalty",
                    models.FloatField(
                        blank=True, help_text="Above 1 discourages tokens that have already appeared.", null=True
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        blank=True,
                        help_text="What apps send as “model”. Empty is the id or folder.",
                        max_length=1024,
                        unique=True,
                        verbose_name="served name",
                    ),
                ),
                (
                    "enabled",
                    models.BooleanField(default=True, help_text="A stopped model is unloaded, and unknown to clients."),
                ),
                (
                    "replica_count",
                    models.IntegerField(
                        default=1,
                        help_text="On each node. They are spread over its GPUs.",
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(64),
                        ],
                        verbose_name="replicas",
                    ),
                ),
                ("restarts", models.IntegerField(default=0, editable=False)),
                ("serve_flags", inference_site.fields.JSONText(editable=False, null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True, verbose_name="created")),
                ("updated_at", models.DateTimeField(auto_now=True, verbose_name="updated")),
            ],
            options={
                "verbose_name": "model",
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Replica",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("node", models.CharField(max_length=300)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("loading", "Loading"),
                            ("downloading", "Downloading"),
                            ("ready", "Ready"),
                            ("draining", "Draining"),
                            ("stopped", "Stopped"),
                            ("failed", "Failed"),
                        ],
                        default="loading",
                        max_length=16,
                    ),
                ),
                ("error", models.TextField(blank=True)),
                ("downloaded_bytes", models.BigIntegerField(default=0)),
                ("download_bytes", models.BigIntegerField(default=0)),
                ("gpu", models.CharField(blank=True, max_length=64, verbose_name="GPU")),
                ("gpu_bytes", models.BigIntegerField(default=0)),
                ("config", inference_site.fields.JSONText(editable=False, null=True)),
                ("sampling_defaults", inference_site.fields.JSONText(editable=False, null=True)),
                ("restarts", models.IntegerField(default=0)),
                ("reload", models.BooleanField(default=False)),
                ("info", inference_site.fields.JSONText(editable=False, null=True)),
                ("load", inference_site.fields.JSONText(editable=False, null=True)),
                ("log", models.TextField(blank=True)),
                ("started_at", models.DateTimeField(auto_now_add=True, verbose_name="started")),
                ("heartbeat_at", models.DateTimeField(default=django.utils.timezone.now, verbose_name="heartbeat")),
                (
                    "model",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="replicas", to="registry.servedmodel"
                    ),
                ),
            ],
            options={
                "ordering": ["-id"],
                "default_permissions": (),
            },
        ),
    ]
