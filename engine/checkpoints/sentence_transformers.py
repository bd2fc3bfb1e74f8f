"""Reads the files in which sentence-transformers says how texts become vectors or scores, in old and new layouts."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.checkpoints.checkpoint import WEIGHTS, Checkpoint
from engine.types.errors import UnsupportedModel

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")]
KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
WITH_WEIGHTS = ("Dense", "LayerNorm")
PIPELINE_FILES = [MODULES, MODEL_CONFIG, *TRANSFORMER_CONFIGS, *(f"*_{kind}/config.json" for kind in KINDS[1:])]
MAX_MODULES = 32
# Settings of the Transformer module that would change its tokens or its layers.
UNSUPPORTED = ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path", "config_args")


@dataclass(frozen=True)
class Module:
    """One of the modules that follow the transformer."""

    kind: str  # one of `KINDS`
    folder: str
    config: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """What a checkpoint's sentence-transformers files say. One that has none gets these defaults."""

    modules: tuple[Module, ...] = ()
    is_cross_encoder: bool = False
    window: Any = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    activation: str | None = None  # of a cross-encoder's logits, as the path of a class
    dimensions: Any = None  # that vectors are cut to by default
    uses_template: bool = False  # whether inputs are rendered as messages, by the chat template
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Pipeline":
        """Reads the files. Raises `UnsupportedModel`, with its name, for a module or setting that we can't honour."""
        model = checkpoint.read_json(MODEL_CONFIG)
        own = next(filter(None, map(checkpoint.read_json, TRANSFORMER_CONFIGS)), {})
        processing = dict(_object(own, "processing_kwargs"))
        template_kwargs = _object(processing, "chat_template")
        refused = [name for name in (*UNSUPPORTED, "config_kwargs") if own.get(name)]
        refused += [f"processing_kwargs.{name}" for name in processing if name != "chat_template" and processing[name]]
        if refused:
            raise UnsupportedModel(f"{TRANSFORMER_CONFIGS[0]} sets {refused[0]}, which is not supported.")
        prompts = {name: text or "" for name, text in _object(model, "prompts").items()}
        default = model.get("default_prompt_name")
        if not all(isinstance(text, str) for text in prompts.values()) or default not in (None, *prompts):
            raise UnsupportedModel(f"{MODEL_CONFIG} must give a text for each prompt, and for default_prompt_name.")
        tokenizer = {**_object(own, "tokenizer_args"), **_object(own, "processor_kwargs")}
        return cls(
            modules=_read_modules(checkpoint),
            is_cross_encoder=model.get("model_type") == "CrossEncoder",
            window=tokenizer.get("model_max_length") or own.get("max_seq_length"),
            lower_case=bool(own.get("do_lower_case")),
            prompts=prompts,
            default_prompt=default,
            activation=model.get("activation_fn"),
            dimensions=model.get("truncate_dim"),
            uses_template="message" in _object(own, "modality_config"),
            template_kwargs=template_kwargs,
        )

    def find(self, kind: str) -> Module | None:
        """Returns the first module of a kind."""
        return next((module for module in self.modules if module.kind == kind), None)

    @property
    def weight_files(self) -> list[str]:
        return [f"{module.folder}/{WEIGHTS}" for module in self.modules if module.kind in WITH_WEIGHTS]

    @property
    def small_files(self) -> list[str]:
        """The names of the files that it may have been read from."""
        return [MODULES, MODEL_CONFIG, *TRANSFORMER_CONFIGS, *(f"{one.folder}/config.json" for one in self.modules)]


def _object(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(value := config.get(name) or {}, Mapping):
        raise UnsupportedModel(f"{name} must be an object in the checkpoint's sentence-transformers files.")
    return value


def _read_modules(checkpoint: Checkpoint) -> tuple[Module, ...]:
    """Returns the modules after the transformer, without those that do nothing outside training."""
    if not (path := checkpoint.path(MODULES)).is_file():
        return ()
    try:
        listed = [(str(entry["type"]), str(entry["path"])) for entry in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise UnsupportedModel(f"{MODULES} must list objects with a type and a path.") from error
    if len(listed) > MAX_MODULES:
        raise UnsupportedModel(f"{MODULES} lists {len(listed)} modules, and the limit is {MAX_MODULES}.")
    modules = []
    for place, (name, folder) in enumerate(listed):
        kind = name.rpartition(".")[2]
        if not name.startswith("sentence_transformers.") or kind not in KINDS:
            raise UnsupportedModel(f"{MODULES} lists {name}, which is not supported. These are: {', '.join(KINDS)}.")
        if (kind == "Transformer") != (place == 0) or (place == 0 and folder not in ("", ".")):
            raise UnsupportedModel(f"{MODULES} must begin with its only Transformer, in the checkpoint's own folder.")
        if kind in ("Transformer", "Dropout"):
            continue
        if not re.fullmatch(r"\w[\w.-]{0,99}", folder):
            raise UnsupportedModel(f"{MODULES} must give {kind} a folder of the checkpoint, not {folder[:100]!r}.")
        if not (config := checkpoint.read_json(f"{folder}/config.json")) and kind != "Normalize":
            raise UnsupportedModel(f"The checkpoint has no {folder}/config.json, which {MODULES} calls for.")
        modules.append(Module(kind, folder, config))
    return tuple(modules)
