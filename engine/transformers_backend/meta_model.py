"""Builds a checkpoint's transformers model with no weights, and refuses what its config alone rules out."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.models.auto import configuration_auto, modeling_auto

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.quantized.config import read_quantization
from engine.kernels.interface import Heads
from engine.models.cache_spec import CacheSpec
from engine.models.layers.spec import KvSpec
from engine.models.model_config import ModelConfig
from engine.models.spec import stored_dtype
from engine.transformers_backend.quantized import check_quantizable
from engine.transformers_backend.states import estimate_state_bytes
from engine.transformers_backend.weights import guess_role
from engine.types.errors import InvalidValue, LoadError, UnsupportedModel

CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
UNSTATED_CONTEXT = 2048
MAX_LAYERS = 1024
UNCACHED_LAYERS = ("linear_attention", "mamba", "conv", "mlp", "moe")
CACHE_POSITIONS = {"get_seq_length", "get_query_offset"}


@contextmanager
def as_unsupported_model(family: str, doing: str) -> Iterator[None]:
    """Turns an error in transformers' code into an `UnsupportedModel` that says what the model failed `doing`."""
    try:
        yield
    except (LoadError, InvalidValue, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers' code for hundreds of models can fail in any way
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        if "'Mask'" in reason:  # it took the stand-in for a mask to be a tensor
            reason = "Its attention is its own, and doesn't go through transformers' attention interface."
        raise UnsupportedModel(f"This {family} model failed {doing}. {reason}") from error


class MetaModel:
    """A checkpoint's transformers config and auto class, with the `ModelConfig` that they give on the meta device."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.family = family = str(checkpoint.config.get("model_type"))
        self._check_kind(checkpoint.config)
        with as_unsupported_model(family, "to be built from its config.json"):
            self.config = (
                AutoConfig.for_model(**deepcopy(checkpoint.config))
                if checkpoint.overrides
                else AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
            )
            for config in (self.config, self.config.get_text_config()):
                vars(config).pop("quantization_config", None)  # we read its matrices, and transformers needn't know
            if self.config.is_encoder_decoder:
                raise UnsupportedModel(f"This {family} model is an encoder-decoder. Only decoders are served.")
            if getattr(self.config.get_text_config(), "num_hidden_layers", 0) > MAX_LAYERS:
                raise UnsupportedModel(f"config.json: num_hidden_layers must be at most {MAX_LAYERS}.")
            self.auto: Any = modeling_auto.AutoModelForCausalLM
            with torch.device("meta"):
                model = self.auto.from_config(self.config, attn_implementation="eager", trust_remote_code=False)
            self._check_layers(model.get_decoder())
            if read_quantization(checkpoint):
                check_quantizable(model, family)
            self.model_class, self.own_config = type(model), model.config  # the text model's, if only that is served
            self.model_config = self._describe(model, stored_dtype(checkpoint.config))

    def _check_kind(self, config: Mapping[str, Any]) -> None:
        """Raises `UnsupportedModel` unless the config is of a decoder that transformers knows."""
        family, named = self.family, config.get("architectures")
        causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
        if family not in configuration_auto.CONFIG_MAPPING_NAMES:
            message = "is unknown to the installed transformers, and a checkpoint's own code is never run"
            raise UnsupportedModel(f"The model type {family!r} ({named}) {message}.")
        if config.get("is_encoder_decoder") or (
            not causal and family in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        ):
            raise UnsupportedModel(f"This {family} model is an encoder-decoder. Only decoders are served.")
        if not causal:
            raise UnsupportedModel(
                f"The model type {family!r} ({named}) is neither a text decoder nor a vision family."
            )
        generators = {causal, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family)} - {None}
        if named and not any(str(generator).lower() in str(named).lower() for generator in generators):
            raise UnsupportedModel(
                f"The architectures of a {family} model must be {min(map(str, generators))}, not {named}."
            )

    def _check_layers(self, body: nn.Module) -> None:
        """Refuses a model whose layers read their positions from transformers' cache.

        Such a layer would take each step for the start of a sequence, which may show only far into one.
        """
        for kind in {type(module) for module in body.modules() if not isinstance(module, PreTrainedModel)}:
            if CACHE_POSITIONS.intersection(inspect.unwrap(kind.forward).__code__.co_names):
                raise UnsupportedModel(f"{kind.__name__} takes positions from transformers' cache, which we don't use.")

    def _describe(self, model: Any, dtype: str) -> ModelConfig:
        """Returns the model's sizes. Those of its cache and state are estimates until it has run."""
        text = model.config.get_text_config()
        stated = text.to_dict()

        def size(name: str, default: int) -> int:
            value = stated.get(name, stated.get(text.attribute_map.get(name)))  # of some layers, if they differ
            return value if isinstance(value, int) and value > 0 else default

        width, queries = size("hidden_size", 1), size("num_attention_heads", 1)
        head = model.get_output_embeddings()
        used = {id(parameter) for part in (model.get_decoder(), head) for parameter in part.parameters()}
        layers = getattr(text, "layer_types", None) or [""] * size("num_hidden_layers", 1)
        heads = Heads(queries, size("num_key_value_heads", queries), size("head_dim", width // queries))
        attending = max(sum(kind not in UNCACHED_LAYERS for kind in layers), 1)
        shapes = {name: tuple(one.shape) for name, one in model.named_parameters() if id(one) in used}
        vocabulary = len(head.weight), len(model.get_input_embeddings().weight)
        return ModelConfig(
            family=self.family,
            vocab_size=len(head.weight),
            added_tokens=max(vocabulary) - len(head.weight),
            width=width,
            row_values=2
            * (3 * width + 2 * heads.qkv_width + 3 * size("intermediate_size", 4 * width)),  # with temporaries
            rope_values=heads.size,
            cache=CacheSpec([*map(KvSpec, _stated_heads(model.get_decoder(), queries))] or [KvSpec(heads)] * attending),
            state_bytes=estimate_state_bytes(model.get_decoder(), width),
            context=_context(text, next(filter(None, (size(key, 0) for key in CONTEXT_KEYS)), UNSTATED_CONTEXT)),
            dtype=dtype,
            shapes=shapes,
            roles={name: guess_role(shape, vocabulary) for name, shape in shapes.items() if len(shape) > 1},
        )


def _stated_heads(body: nn.Module, queries: int) -> Iterator[Heads]:
    """Yields the heads of each attention layer that states them, since layers may differ from the config."""
    for layer in body.modules():
        sizes = [getattr(layer, name, None) or 0 for name in ("head_dim", "qk_head_dim", "v_head_dim")]
        if (group := getattr(layer, "num_key_value_groups", None)) and any(sizes):
            yield Heads(queries, max(queries // group, 1), max(sizes))


def _context(text: Any, stated: int) -> int:
    """Returns the context that the rope settings allow, by the same rules as for our own decoder.

    Yarn extends it. Longrope would change the angles of cached tokens past the trained length, so it ends there.
    """
    given = getattr(text, "rope_parameters", None) or {}
    ends = []
    for rope in [one for one in given.values() if isinstance(one, Mapping)] or [given]:
        trained = rope.get("original_max_position_embeddings") or stated
        extended = max(stated, int(trained * (rope.get("factor") or 1)))
        ends.append({"longrope": min(stated, trained), "yarn": extended}.get(str(rope.get("rope_type")), stated))
    return min(ends)
