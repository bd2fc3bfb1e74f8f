"""Every check of a model that needs none of its weights, and what it will take to run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.errors import UnsupportedModel
from engine.hub import find_checkpoint
from engine.inputs.processor import Processor
from engine.inputs.template import compile_template
from engine.models.blueprint import Blueprint, read_blueprint
from engine.models.vision import open_vision
from engine.sizing import cpu_needs, gpu_needs

if TYPE_CHECKING:
    from engine.models.vision.adapter import Vision


class SmallFiles:
    """A checkpoint's configs and tokenizer, fetched and found servable. Raises `LoadError` or `InvalidConfig`."""

    def __init__(self, config: EngineConfig) -> None:
        self.checkpoint: Checkpoint = find_checkpoint(config.model, config.revision)
        checkpoint = self.checkpoint
        self.blueprint: Blueprint = read_blueprint(checkpoint)
        self.context = self.blueprint.context_for(config.max_model_len)
        if not checkpoint.has_tokenizer and config.load_format != "dummy":
            raise UnsupportedModel(
                "The checkpoint has no tokenizer.json. Save its tokenizer with transformers to get one."
            )
        self.tokenizer: Tokenizer = checkpoint.load_tokenizer()
        self.template = config.chat_template or checkpoint.chat_template
        if self.template:
            compile_template(self.template)
        self.vision: Vision | None = open_vision(checkpoint, self.blueprint.family, config.limit_mm_per_prompt)
        self.processor = self.vision.processor if self.vision else Processor(checkpoint, {})
        if checkpoint.has_tokenizer:
            self.processor.check_tokenizer(self.tokenizer)
        self.sampling_defaults = checkpoint.sampling_defaults
        self.eos_token_ids = checkpoint.eos_token_ids(
            self.tokenizer, self.blueprint.vocab_size, self.processor.eos_tokens
        )


@dataclass(frozen=True)
class Preflight:
    family: str
    route: str
    media_limits: dict[str, int]
    context: int
    has_chat_template: bool
    weight_bytes: int
    cache_bytes: int  # for one whole context
    total_bytes: int


def preflight(config: EngineConfig) -> Preflight:
    """Memory is a GPU's if the config asks for one, and otherwise a CPU's. This may load torch.

    A model of the general route can still be refused when it is loaded, by the probe that needs its weights.
    """
    files = SmallFiles(config)
    needs = (gpu_needs if config.device == "cuda" else cpu_needs)(config, files.checkpoint)
    facts = files.blueprint.family, files.blueprint.route, files.processor.limits, files.context, bool(files.template)
    return Preflight(*facts, needs.weight_bytes, needs.cache_bytes, needs.fixed_bytes + needs.cache_bytes)
