"""Finds LoRA adapters and checks them against a base model, without its weights or torch."""

from collections.abc import Sequence
from functools import cached_property

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.hub import configured_checkpoint
from engine.checkpoints.local import checkpoint_of
from engine.checkpoints.lora.config import MERGE
from engine.checkpoints.lora.finding import adapter_stamp, find_adapter
from engine.host.lru import Cache
from engine.models.lora import AdapterReader
from engine.models.model_config import ModelConfig
from engine.models.spec import NeedsTransformers, read_spec
from engine.pooling.task import is_pooled
from engine.types.config import EngineConfig
from engine.types.errors import InvalidRequest, LoadError, UnsupportedModel
from engine.types.info import ModelInfo
from engine.types.lora import LoraAdapter, LoRARequest

KNOWN_BYTES = 2**22  # of what is remembered of checked adapters, which is enough for 4096


class LoraBase:
    """A model that adapters are checked against. Raises `LoadError` if it takes none."""

    def __init__(self, config: EngineConfig, info: ModelInfo | None = None) -> None:
        """Takes the checkpoint from `info` if the model is loaded, and otherwise finds it."""
        checkpoint: Checkpoint = checkpoint_of(info) if info else configured_checkpoint(config)
        if info.task != "generate" if info else is_pooled(config, checkpoint):
            raise UnsupportedModel(f"A model that makes embeddings or scores takes no LoRA adapters. {MERGE}")
        try:
            spec = read_spec(checkpoint.config)
            self._shapes, self._family = ModelConfig.of(spec).lora.shapes, spec.family
        except NeedsTransformers as error:
            raise UnsupportedModel(f"The Transformers backend takes no LoRA adapters. {error} {MERGE}") from error
        self._config = config

    def open(self, name: str, source: str, revision: str | None = None) -> LoraAdapter:
        """Finds or downloads an adapter, and checks all its tensors. Raises `LoadError`."""
        folder, commit = find_adapter(source, revision, self._config.download_dir)
        reader = AdapterReader(folder, self._shapes, self._family)
        rank, size, projections = 0, 0, set()
        for update in reader.updates():
            rank, size = max(rank, update.rank), size + update.a.bits.nbytes + update.b.bits.nbytes
            projections.add(update.module.rpartition(".")[2])
        if (most := self._config.max_lora_rank) and rank > most:
            raise UnsupportedModel(f"The adapter's rank is {rank}, and the model's max_lora_rank is {most}.")
        return LoraAdapter(
            name=name,
            folder=str(folder),
            digest=reader.digest,
            rank=rank,
            revision=commit,
            projections=tuple(sorted(projections)),
            stored_bytes=size,
            trained_on=reader.config.trained_on,
        )


class LoraFinder:
    """Finds the adapters of a loaded model. Each is checked once, and again when its files have changed."""

    def __init__(self, config: EngineConfig, info: ModelInfo) -> None:
        self._config, self._info = config, info
        self._known: Cache[LoraAdapter] = Cache(KNOWN_BYTES)

    @cached_property
    def _base(self) -> LoraBase:
        return LoraBase(self._config, self._info)

    def open(self, name: str, source: str, revision: str | None = None) -> LoraAdapter:
        """Does what `LoraBase.open` does."""
        key = name, source, revision, adapter_stamp(source)
        if (adapter := self._known.get(key)) is None:
            self._known.put(key, adapter := self._base.open(name, source, revision), 0)
        return adapter

    def find(self, requests: Sequence[LoRARequest | None]) -> list[LoraAdapter | None]:
        """Returns each request's adapter. Raises `InvalidRequest`."""
        if not all(one is None or isinstance(one, LoRARequest) for one in requests):
            message = "lora_request must be a LoRARequest, or a list with one or None for each prompt."
            raise InvalidRequest(message, "lora_request")
        found = {}
        for one in filter(None, dict.fromkeys(requests)):
            try:
                found[one] = self.open(one.name, one.path)
            except LoadError as error:
                raise InvalidRequest(f"The LoRA adapter {one.name} can't be used. {error}", "lora_request") from error
        return [found[one] if one else None for one in requests]
