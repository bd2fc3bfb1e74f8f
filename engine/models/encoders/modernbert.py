"""ModernBERT: norms before each part, a gated GELU, and layers of local and global attention, each with its rope."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.models.encoders.parts import EncoderAttention, EncoderShape, PackedBatch, Stage
from engine.models.layers.loader import GELUS, Loader
from engine.models.layers.parts import Activations
from engine.models.rope import Rope, RopeStyle, read_rope
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

if TYPE_CHECKING:
    from torch import Tensor

DEFAULTS = {
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "classifier_pooling": "cls",
    "norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160_000.0,
    "local_rope_theta": 10_000.0,
}
GLOBAL, LOCAL = "full_attention", "sliding_attention"

_check = Validator(InvalidValue)


class ModernBertLayer:
    """One layer. It begins with `x.normed` ready, and ends with the norm that follows it."""

    def __init__(self, load: Loader, index: int, kind: str, shape: EncoderShape, config: Mapping[str, Any]) -> None:
        own, width = load.under(f"layers.{index}"), shape.width
        window = config["local_attention"] // 2 + 1 if kind == LOCAL else None
        self._kernels, self._kind, self._gelu = load.source.kernels, kind, GELUS[config["hidden_activation"]]
        self._attention = EncoderAttention(
            own, shape, qkv="attn.Wqkv", out="attn.Wo", bias=bool(config.get("attention_bias")), window=window
        )
        self._gate_up = own.linear("mlp.Wi", 2 * shape.mlp_width, width, bias=bool(config.get("mlp_bias")))
        self._down = own.linear("mlp.Wo", width, shape.mlp_width, bias=bool(config.get("mlp_bias")))
        norm = partial(load.layer_norm, width=width, eps=config["norm_eps"], bias=bool(config.get("norm_bias")))
        self._before_mlp = norm(f"layers.{index}.mlp_norm")
        self._next_norm = norm(f"layers.{index + 1}.attn_norm" if index + 1 < shape.layers else "final_norm")

    def run(self, step: Mapping[str, Tensor], x: Activations) -> None:
        self._attention.run(x, step["bounds"], getattr(x, f"{self._kind}_rotations"))
        self._before_mlp(x.residual, x.update, out=x.normed)
        self._kernels.gated_gelu(self._gate_up(x.normed, out=x.gate_up), self._gelu, x.gated)
        self._next_norm(x.residual, self._down(x.gated, out=x.update), out=x.normed)


class ModernBert:
    """A `PackedModel`."""

    def __init__(self, load: Loader, config: Mapping[str, Any]) -> None:
        self._shape = shape = EncoderShape.read(config)
        _check.choice("hidden_activation", config["hidden_activation"], GELUS)
        _check.number("norm_eps", config["norm_eps"], 0, 1)
        _check.integer("local_attention", config["local_attention"], 1, 2**24)
        if shape.heads.size % 2 or config.get("is_causal"):
            _check.refuse("model_type", "modernbert", "bidirectional, with heads of an even size")
        kinds = _layer_kinds(config, shape.layers)
        self._kernels, self._ropes = load.source.kernels, {kind: _rope(config, kind, shape) for kind in set(kinds)}
        self._rotations: dict[str, Tensor] = {}
        self._words = load.tensor("embeddings.tok_embeddings.weight", shape.vocab_size, shape.width)
        self._norm = load.layer_norm(
            "embeddings.norm", shape.width, config["norm_eps"], bias=bool(config.get("norm_bias"))
        )
        layers = [ModernBertLayer(load, i, kind, shape, config) for i, kind in enumerate(kinds)]
        self.stages: list[Stage] = [self._embed, *(layer.run for layer in layers)]
        self.buffers = dict.fromkeys(("residual", "normed", "update", "attended"), shape.width)
        self.buffers |= {"qkv": shape.heads.qkv_width, "gate_up": 2 * shape.mlp_width, "gated": shape.mlp_width}
        self.buffers |= {f"{kind}_rotations": shape.heads.size for kind in self._ropes}

    def prepare(self, window: int, rows: int, inputs: int) -> None:
        from engine.models.rotations import rotation_table  # a model is sized without torch

        for kind, rope in self._ropes.items():
            self._rotations[kind] = rotation_table(rope, window).to(self._kernels.device)

    def describe(self, batch: PackedBatch) -> dict[str, np.ndarray]:
        return {"token_ids": batch.token_ids, "positions": batch.positions(), "bounds": batch.bounds}

    def _embed(self, step: Mapping[str, Tensor], x: Activations) -> None:
        for kind, table in self._rotations.items():
            self._kernels.gather(table, step["positions"], getattr(x, f"{kind}_rotations"))
        self._kernels.gather(self._words, step["token_ids"], x.update)
        for out in (x.residual, x.normed):  # the first layer has no norm of its own
            self._norm(x.update, out=out)


def _layer_kinds(config: Mapping[str, Any], layers: int) -> list[str]:
    _check.integer("global_attn_every_n_layers", every := config["global_attn_every_n_layers"], 1, 1024)
    kinds = config.get("layer_types") or [LOCAL if i % every else GLOBAL for i in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (GLOBAL, LOCAL) for kind in kinds):
        _check.refuse("layer_types", kinds, f"a list of {layers} kinds, each {GLOBAL} or {LOCAL}")
    return kinds


def _rope(config: Mapping[str, Any], kind: str, shape: EncoderShape) -> Rope:
    """Reads the rope of one kind of layer, in transformers' older spelling or its newer one."""
    theta = (kind == LOCAL and config["local_rope_theta"]) or config["global_rope_theta"]
    try:
        given = {**((config.get("rope_parameters") or {}).get(kind) or {}), **(config.get("rope_scaling") or {})}
    except (AttributeError, TypeError):
        _check.refuse("rope_parameters", config.get("rope_parameters"), "an object for each kind of layer")
    return read_rope({"rope_theta": theta, "rope_parameters": given}, RopeStyle(), shape.heads.size, shape.positions)
