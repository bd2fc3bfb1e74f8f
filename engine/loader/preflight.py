"""Every check of a model that needs none of its weights, and what it will take to run."""

from dataclasses import dataclass
from typing import Any

from engine.chat.template_check import check_template
from engine.checkpoints.checkpoint import GENERATION_CONFIG, Checkpoint
from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.hub import configured_checkpoint, find_files
from engine.checkpoints.local import weight_format
from engine.host import machine
from engine.loader.draft_checks import blaming_the_draft, check_vocabulary
from engine.loader.estimate import ResolvedModel
from engine.loader.memory.sizing import DeviceMemory
from engine.loader.pooling_model import PoolingModel
from engine.pooling.task import is_pooled
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig, InvalidRequest, LoadError, UnsupportedModel
from engine.types.overrides import read_generation_config
from engine.types.params import NEUTRAL
from engine.types.pooling import Task


class ModelFiles:
    """A checkpoint's configs and tokenizer, fetched and found servable. Raises `LoadError` or `InvalidConfig`."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint | None = None) -> None:
        self.model = model = ResolvedModel.of(config, checkpoint)
        checkpoint, model_config, processor = model.checkpoint, model.model_config, model.processor
        model_config.context_for(config.max_model_len)  # refuses one that the model lacks
        if isinstance(checkpoint, GgufCheckpoint):  # whose tensors are known before the download
            model.open_weights().expect(model_config.shapes)
            if config.load_format == "dummy":
                raise InvalidConfig("load_format can't be dummy for a GGUF file. Unset it.", "load_format")
        if not checkpoint.has_tokenizer and config.load_format != "dummy":
            raise UnsupportedModel(
                "The checkpoint has no tokenizer.json. Save its tokenizer with transformers to get one."
            )
        self.tokenizer = checkpoint.load_tokenizer()
        self.template = config.chat_template or checkpoint.chat_template
        if self.template:
            variables = {**checkpoint.named_tokens, **processor.template_defaults}
            variables |= config.default_chat_template_kwargs or {}
            check_template(self.template, variables, must_render=bool(config.chat_template))
        if checkpoint.has_tokenizer:
            processor.check_tokenizer(self.tokenizer)
        if model.draft and config.load_format != "dummy":
            with blaming_the_draft(model.draft.config):
                check_vocabulary(model.draft.checkpoint, self.tokenizer)
        try:
            if processor.options:  # a text model takes no media, so it may ignore them
                processor.read_options(config.mm_processor_kwargs)
        except InvalidRequest as error:
            raise InvalidConfig(str(error), "mm_processor_kwargs") from error
        self.sampling_defaults, self.max_new_tokens = _read_generation(config, checkpoint)
        self.eos_token_ids = checkpoint.eos_token_ids(self.tokenizer, model_config.vocab_size, processor.eos_tokens)


def _read_generation(config: EngineConfig, checkpoint: Checkpoint) -> tuple[dict[str, Any], int | None]:
    """Returns the default sampling settings, and the most tokens that an answer may have.

    As in vLLM, the checkpoint's own `max_new_tokens` is only a default, and one that the operator gives is a limit.
    """
    source, given = config.generation_config or "auto", {}
    if source not in ("auto", "vllm"):
        other = find_files(source, None, config.download_dir, [GENERATION_CONFIG])
        if not other.path(GENERATION_CONFIG).is_file():
            raise InvalidConfig(
                f"generation_config names {source}, which has no {GENERATION_CONFIG}.", "generation_config"
            )
        given = other.sampling_defaults
    given |= read_generation_config(config.override_generation_config or {})
    return NEUTRAL | (checkpoint.sampling_defaults if source == "auto" else {}) | given, given.get("max_tokens")


@dataclass(frozen=True, kw_only=True)
class Preflight:
    """How a model would run on a device, as the model check shows it."""

    family: str
    weight_format: str
    route: str
    media_limits: dict[str, int]
    context: int
    sequences: int
    has_chat_template: bool
    weight_bytes: int
    cache_bytes: int  # for one whole context
    total_bytes: int
    shortened: str  # how the default context or sequences were lowered to fit
    misfit: str  # why it can't start in this memory; the figures are then the least that it needs
    unused_towers: str = ""  # a notice, if the checkpoint has any that aren't run
    task: Task = "generate"
    draft: str = ""  # the draft model's family and format. The sizes include it


def resolve_model(config: EngineConfig) -> ResolvedModel | PoolingModel:
    """Finds a model of any task, so that its memory can be estimated. Raises `LoadError` or `InvalidConfig`."""
    checkpoint = configured_checkpoint(config)
    return (PoolingModel if is_pooled(config, checkpoint) else ResolvedModel).of(config, checkpoint)


def preflight(config: EngineConfig, memory: DeviceMemory | None = None) -> Preflight:
    """Checks a model, and returns how it would run in `memory`, which by default is all of this machine's RAM.

    This may load torch. A model on the Transformers backend can still be refused when it is loaded, by the probe that
    needs its weights.
    """
    memory = memory or DeviceMemory(total_bytes=machine.total_memory(), free_bytes=machine.total_memory())
    model: ResolvedModel | PoolingModel
    traits: dict[str, Any]
    if is_pooled(config, checkpoint := configured_checkpoint(config)):
        (model := PoolingModel.of(config, checkpoint)).check_inputs()
        traits = {"family": checkpoint.config["model_type"], "route": "own", "task": model.spec.task}
        traits |= {"media_limits": {}, "has_chat_template": False}
    else:
        model = (files := ModelFiles(config, checkpoint)).model
        traits = {"family": model.model_config.family, "route": model.model_config.route}
        traits |= {"media_limits": model.processor.limits, "has_chat_template": bool(files.template)}
        traits["unused_towers"] = model.unused_towers
        if draft := model.draft:
            traits["draft"] = f"{draft.model_config.family}, {weight_format(draft.checkpoint)}"
    whole = model.estimate(memory)
    try:
        needs, misfit = whole.fit(min(whole.full_share(memory), memory.free_bytes)), ""
    except LoadError as error:
        needs, misfit = whole.least, str(error)
    return Preflight(
        **traits,
        weight_format=weight_format(checkpoint),
        context=needs.context,
        sequences=needs.sequences,
        weight_bytes=needs.weight_bytes,
        cache_bytes=needs.cache_bytes,
        total_bytes=needs.total_bytes,
        shortened="" if misfit else needs.shortfall(whole),
        misfit=misfit,
    )
