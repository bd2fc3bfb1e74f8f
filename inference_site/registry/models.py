"""What should run (`ServedModel`) and what does (`Replica`). Nodes make the second follow the first.

A replica's state only moves forward: once it has ended, nothing that its worker writes can bring it back.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models, transaction
from django.utils import timezone

from engine import EngineConfig, InvalidConfig
from engine.config import DEVICES, DTYPES, KERNELS, LOAD_FORMATS, QUANTIZATIONS
from engine.info import ModelInfo
from engine.inputs.template import compile_template
from inference_site.fields import JSONText

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
STARTING_TIMEOUT = timedelta(seconds=60)  # its machine is busy loading, and it holds no request
MAX_ERROR_LENGTH = 2000
MAX_REPLICAS = 64
ENGINE_SETTINGS = (
    "revision",
    "dtype",
    "quantization",
    "device",
    "kernels",
    "load_format",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "enable_prefix_caching",
    "enforce_eager",
    "speculative_config",
    "limit_mm_per_prompt",
    "chat_template",
)


def _choice(options: Any, help_text: str) -> "models.CharField[str, str]":
    return models.CharField(max_length=16, default="auto", choices=[(o, o) for o in options], help_text=help_text)


def _size(name: str, help_text: str) -> "models.BigIntegerField[int | None, int | None]":
    return models.BigIntegerField(name, null=True, blank=True, help_text=help_text)


class ServedModel(models.Model):
    source = models.CharField(max_length=1024, help_text="A Hugging Face id, or a folder on the nodes.")
    name = models.CharField(
        max_length=1024, unique=True, blank=True, help_text="What clients send as “model”. Empty means the source."
    )
    enabled = models.BooleanField(default=True, help_text="A disabled model is unloaded, and unknown to clients.")
    replica_count = models.IntegerField(
        "replicas",
        default=1,
        validators=[MinValueValidator(1), MaxValueValidator(MAX_REPLICAS)],
        help_text="On each node. They are spread over its GPUs.",
    )
    revision = models.CharField(max_length=255, blank=True, help_text="A branch, tag or commit on the hub.")
    dtype = _choice(DTYPES, "How weights are kept. “auto” is as the checkpoint has them.")
    quantization = models.CharField(
        max_length=16,
        blank=True,
        choices=[(name, name) for name in QUANTIZATIONS],
        help_text="“int8” takes less memory and gives faster tokens, with slightly different logprobs.",
    )
    device = _choice(DEVICES, "Where the model runs.")
    kernels = _choice(KERNELS, "“reference” is plain torch: slow, for ruling our kernels out.")
    load_format = _choice(LOAD_FORMATS, "“dummy” gives random weights.")
    max_model_len = _size("context length", "Tokens of prompt and answer together. Empty is the model's own.")
    max_num_seqs = _size("sequences at once", "Empty leaves it to the engine.")
    max_num_batched_tokens = _size("tokens per step", "Empty leaves it to the engine.")
    kv_cache_memory_bytes = _size("KV cache bytes", "Empty leaves it to the engine.")
    gpu_memory_utilization = models.FloatField(
        "GPU memory share", null=True, blank=True, help_text="Of one card, up to 1. Empty goes by the model's size."
    )
    enable_prefix_caching = models.BooleanField("prefix caching", default=True)
    enforce_eager = models.BooleanField(default=False, help_text="Never use CUDA graphs.")
    speculative_config = models.JSONField(
        "speculation",
        null=True,
        blank=True,
        help_text='Faster when answers quote their prompts. As in {"method": "ngram", "num_speculative_tokens": 5}.',
    )
    limit_mm_per_prompt = models.JSONField("media per prompt", null=True, blank=True, help_text='As in {"image": 1}.')
    chat_template = models.TextField(blank=True, help_text="Jinja, in place of the checkpoint's own.")
    serve_flags = JSONText(list[str])  # the settings that `serve` was given for it; None unless `serve` names it
    created_at = models.DateTimeField("created", auto_now_add=True)
    updated_at = models.DateTimeField("updated", auto_now=True)

    class Meta:
        verbose_name = "model"
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def save(self, **options: Any) -> None:
        """Saving is also how an operator says "try again", so earlier failures stop counting."""
        super().save(**options)
        self.replicas.ended().delete()

    def clean(self) -> None:
        if not self.source:
            return
        self.name = self.name or self.source
        for field in ("source", "name", "revision"):
            if not getattr(self, field).isprintable():
                raise ValidationError({field: f"{field} must be printable text."})
        with suppress(OSError, RuntimeError):  # then it is no folder, and the engine will say so
            if (folder := Path(self.source).expanduser()).is_dir():
                self.source = str(folder.absolute())  # workers may run from elsewhere
        self.chat_template = self.chat_template.replace("\r\n", "\n")
        try:
            self.engine_config()
            compile_template(self.chat_template)
        except InvalidConfig as error:
            raise ValidationError({error.param: error.message}) from error

    @classmethod
    def named(cls, name: str) -> "ServedModel | None":
        """The enabled model that clients know by this name."""
        return cls.objects.filter(name=name, enabled=True).first() if name.isprintable() else None

    @classmethod
    @transaction.atomic
    def adopt(cls, sources: Mapping[str, str], flags: Mapping[str, Any]) -> None:
        """Serve these models (name to source) in place of those that the last command line named.

        A flag that was dropped returns to its default. Settings that no flag has touched stay as the admin left them.
        """
        cls.objects.filter(serve_flags__isnull=False).exclude(name__in=sources).update(enabled=False, serve_flags=None)
        for name, source in sources.items():
            model = cls.objects.filter(name=name).first() or cls(name=name)
            dropped = {flag: getattr(cls(), flag) for flag in model.serve_flags or ()}
            for field, value in {**dropped, **flags, "source": source, "enabled": True}.items():
                setattr(model, field, value)
            model.serve_flags = list(flags)
            model.full_clean()
            model.save()

    def engine_config(self) -> EngineConfig:
        settings = {name: value for name in ENGINE_SETTINGS if (value := getattr(self, name)) != ""}
        return EngineConfig(model=self.source, **settings)

    def is_ready(self) -> bool:
        return self.replicas.ready().exists()

    def is_broken(self) -> bool:
        """Whether waiting is pointless: it has failed to load since it was last saved, and is running nowhere."""
        states = set(self.replicas.values_list("state", flat=True))
        return Replica.State.FAILED in states and Replica.State.READY not in states


class ReplicaQuerySet(models.QuerySet["Replica"]):
    def live(self) -> "ReplicaQuerySet":
        return self.exclude(state__in=Replica.ENDED)

    def ended(self) -> "ReplicaQuerySet":
        return self.filter(state__in=Replica.ENDED)

    def silent(self) -> "ReplicaQuerySet":
        now = timezone.now()
        late = self.live().filter(heartbeat_at__lt=now - HEARTBEAT_TIMEOUT)
        return late.exclude(state__in=Replica.STARTING, heartbeat_at__gte=now - STARTING_TIMEOUT)

    def ready(self) -> "ReplicaQuerySet":
        return self.filter(state=Replica.State.READY, heartbeat_at__gte=timezone.now() - HEARTBEAT_TIMEOUT)

    def end(self, error: str = "", *, failed: bool = False) -> int:
        text = error[:MAX_ERROR_LENGTH].replace("\0", "").encode(errors="replace").decode()
        return self.live().update(state=Replica.State.FAILED if failed else Replica.State.STOPPED, error=text)


class Replica(models.Model):
    """One life of one worker and its engine."""

    class State(models.TextChoices):
        LOADING = "loading"
        DOWNLOADING = "downloading"
        READY = "ready"
        DRAINING = "draining"  # finishing its requests, and taking no more
        STOPPED = "stopped"
        FAILED = "failed"  # the engine said why it can't load the model

    ENDED = (State.STOPPED, State.FAILED)
    STARTING = (State.LOADING, State.DOWNLOADING)

    model = models.ForeignKey(ServedModel, models.CASCADE, related_name="replicas")
    node = models.CharField(max_length=300)
    state = models.CharField(max_length=16, choices=State, default=State.LOADING)
    error = models.TextField(blank=True)
    downloaded_bytes = models.BigIntegerField(default=0)
    download_bytes = models.BigIntegerField(default=0)
    gpu = models.CharField("GPU", max_length=64, blank=True)  # the card's UUID
    gpu_bytes = models.BigIntegerField(default=0)  # promised to it on that card, while it lives
    config = JSONText(EngineConfig)
    info = JSONText(ModelInfo)
    started_at = models.DateTimeField("started", auto_now_add=True)
    heartbeat_at = models.DateTimeField("heartbeat", default=timezone.now)

    objects = ReplicaQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return f"Replica {self.pk} on {self.node}"

    @classmethod
    def begin(cls, model: ServedModel, node: str) -> "Replica":
        """The model's last ended replica is kept, to show why another was needed."""
        model.replicas.filter(pk__in=list(model.replicas.ended().values_list("pk", flat=True)[1:])).delete()
        return cls.objects.create(model=model, node=node, config=model.engine_config())

    def beat(self) -> str | None:
        """Returns the state, which others may have changed, or None once the replica has ended."""
        self._row().live().update(heartbeat_at=timezone.now())
        return self._row().live().values_list("state", flat=True).first()

    def lock_neighbours(self) -> list["Replica"]:
        """The node's other live replicas. Until the transaction ends, none of them can reserve anything."""
        rows = Replica.objects.filter(node=self.node).live().select_for_update()
        return [other for other in rows if other != self]

    def reserve(self, gpu: str, size: int) -> None:
        self._row().update(gpu=gpu, gpu_bytes=size)

    def report_download(self, done: int, total: int) -> None:
        state = self.State.DOWNLOADING if done < total else self.State.LOADING
        self._row().filter(state__in=self.STARTING).update(state=state, downloaded_bytes=done, download_bytes=total)

    def become_ready(self, info: ModelInfo) -> None:
        self._row().filter(state__in=self.STARTING).update(state=self.State.READY, info=info)
        Replica.objects.filter(model=self.model_id, node=self.node, state=self.State.FAILED).delete()

    def has_successor(self) -> bool:
        """Whether its model is still to be served, so that another replica can take its requests."""
        return ServedModel.objects.filter(pk=self.model_id, enabled=True).exists()

    def drain(self) -> None:
        self._row().live().update(state=self.State.DRAINING)

    def end(self, error: str = "", *, failed: bool = False) -> bool:
        """False if it had ended already."""
        return bool(self._row().end(error, failed=failed))

    def _row(self) -> ReplicaQuerySet:
        return Replica.objects.filter(pk=self.pk)
