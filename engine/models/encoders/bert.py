"""BERT, and RoBERTa and XLM-RoBERTa, which differ from it only in how they number positions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.models.encoders.parts import EncoderAttention, EncoderShape, PackedBatch, Stage
from engine.models.layers.loader import GELUS, Loader
from engine.models.layers.parts import Activations
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

if TYPE_CHECKING:
    from torch import Tensor

DEFAULTS = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2}

_check = Validator(InvalidValue)


class BertLayer:
    """Attention and an MLP, each followed by a layer norm of the residual, which is `x.normed` itself."""

    def __init__(self, load: Loader, shape: EncoderShape, config: Mapping[str, Any]) -> None:
        qkv = "attention.self.query attention.self.key attention.self.value"
        self._attention = EncoderAttention(load, shape, qkv=qkv, out="attention.output.dense")
        self._mlp = load.mlp(
            "intermediate.dense output.dense", (shape.width, shape.mlp_width, shape.width), config["hidden_act"]
        )
        self._after_attention, self._after_mlp = (
            load.layer_norm(name, shape.width, config["layer_norm_eps"])
            for name in ("attention.output.LayerNorm", "output.LayerNorm")
        )

    def run(self, step: Mapping[str, Tensor], x: Activations) -> None:
        self._attention.run(x, step["bounds"])
        self._after_attention(x.normed, x.update, out=x.normed)
        self._mlp.up(x.normed, x.hidden, self._mlp.gelu)
        self._mlp.down(x.hidden, out=x.update)
        self._after_mlp(x.normed, x.update, out=x.normed)


class Bert:
    """A `PackedModel`. With a `padding_id`, positions start after that id and don't count it, as RoBERTa's do."""

    def __init__(self, load: Loader, config: Mapping[str, Any], padding_id: int | None = None) -> None:
        shape, tables = EncoderShape.read(config), load.under("embeddings")
        _check.choice("position_embedding_type", config.get("position_embedding_type") or "absolute", ("absolute",))
        _check.choice("hidden_act", config["hidden_act"], GELUS)
        _check.number("layer_norm_eps", config["layer_norm_eps"], 0, 1)
        _check.integer("type_vocab_size", config["type_vocab_size"], 1, 256)
        if config.get("is_decoder"):
            _check.refuse("is_decoder", True, "false")
        self._kernels, self._padding_id, self._last_type = (
            load.source.kernels,
            padding_id,
            config["type_vocab_size"] - 1,
        )
        self._words = tables.tensor("word_embeddings.weight", shape.vocab_size, shape.width)
        self._positions = tables.tensor("position_embeddings.weight", shape.positions, shape.width)
        self._types = tables.tensor("token_type_embeddings.weight", config["type_vocab_size"], shape.width)
        self._norm = tables.layer_norm("LayerNorm", shape.width, config["layer_norm_eps"])
        layers = [BertLayer(load.under(f"encoder.layer.{i}"), shape, config) for i in range(shape.layers)]
        self.stages: list[Stage] = [self._embed, *(layer.run for layer in layers)]
        self.buffers = dict.fromkeys(("normed", "update", "attended"), shape.width)
        self.buffers |= {"qkv": shape.heads.qkv_width, "hidden": shape.mlp_width}

    def prepare(self, window: int, rows: int, inputs: int) -> None:
        """Does nothing, since it needs only the buffers."""

    def describe(self, batch: PackedBatch) -> dict[str, np.ndarray]:
        if self._padding_id is None:
            positions = batch.positions()
        else:
            counted = np.cumsum(is_text := batch.token_ids != self._padding_id)
            before = (counted - is_text)[batch.bounds[:-1]].repeat(batch.lengths)
            positions = (counted - before) * is_text + self._padding_id
        types = np.minimum(batch.type_ids, self._last_type)
        return {"token_ids": batch.token_ids, "type_ids": types, "positions": positions, "bounds": batch.bounds}

    def _embed(self, step: Mapping[str, Tensor], x: Activations) -> None:
        self._kernels.gather(self._words, step["token_ids"], x.normed)
        self._kernels.gather(self._types, step["type_ids"], x.update)
        self._kernels.add(x.update, x.normed)
        self._kernels.gather(self._positions, step["positions"], x.update)
        self._norm(x.normed, x.update, out=x.normed)
