"""Molmo2's decoder: Qwen3, or else OLMo 3, which has its norms after the mixer and the MLP, and across all heads.

As published, its projections are fused and have OLMo's names. transformers can also save them apart, under Llama's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from engine.kernels.interface import LayerCache, Step
from engine.models.families.family import MOST_LAYERS, Config, Family, Names
from engine.models.layers.attention import QK_NORMS, QKV, Attention
from engine.models.layers.loader import Loader
from engine.models.layers.parts import LLAMA_NORMS, Activations, GatedMlp, PreNorms
from engine.models.layers.spec import CheckedConfig, LayerSpec
from engine.models.rope import RopeStyle
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

if TYPE_CHECKING:
    from torch import Tensor

SCALED, UNSCALED = "scaled_rope", "unscaled_rope"  # its kinds of layer

_check = Validator(InvalidValue)


def _normed_inputs(x: Activations, spec: LayerSpec) -> Activations:
    """Returns the buffers for a mixer or an MLP. If the norm comes after it, it reads the residual itself."""
    return Activations(**vars(x) | {"normed": x.residual}) if spec.config.get("norm_after") else x


class Molmo2Attention(Attention):
    """Attention with a norm of each query and key head, or one of all the queries and one of all the keys."""

    def __init__(self, load: Loader, spec: LayerSpec, **names: Any) -> None:
        _check.choice("qk_norm_type", kind := spec.config["qk_norm_type"], ("qwen3", "olmo"))
        super().__init__(load, spec, qk_norms=QK_NORMS if kind == "qwen3" else (), **names)
        splits = zip(QK_NORMS if kind == "olmo" else (), self._splits, strict=False)
        self._wide_norms = [load.split_norm(module, split, spec.norm_eps) for module, split in splits]

    def run(self, x: Activations, step: Step, cache: LayerCache) -> None:
        super().run(_normed_inputs(x, self._spec), step, cache)

    def _store(self, x: Activations, qkv: Tensor, step: Step, cache: LayerCache) -> None:
        for norm, columns in zip(self._wide_norms, qkv.split([one.size for one in self._splits], 1), strict=False):
            norm(columns, out=columns)
        super()._store(x, qkv, step, cache)


class Molmo2Mlp(GatedMlp):
    """The usual MLP, which may have no norm before it."""

    def __init__(self, load: Loader, spec: LayerSpec, **names: Any) -> None:
        super().__init__(load, spec, **names)
        self._layer = spec

    def run(self, x: Activations) -> None:
        super().run(_normed_inputs(x, self._layer))


class PostNorms(PreNorms):
    """Normalises the mixer's and the MLP's updates, in place of their inputs."""

    def before_mixer(self, x: Activations, *, is_first_layer: bool) -> None:
        if not is_first_layer:
            self._before_mixer.kernels.add(x.update, x.residual)

    def before_mlp(self, x: Activations) -> None:
        self._before_mixer.kernels.add(self._before_mixer(x.update, out=x.update), x.residual)

    def after_mlp(self, x: Activations) -> None:
        self._before_mlp(x.update, out=x.update)


def _norms(load: Loader, spec: LayerSpec, *, names: tuple[str, str] = LLAMA_NORMS) -> PreNorms:
    return (PostNorms if spec.config.get("norm_after") else PreNorms)(load, spec, before=names)


def _translate(config: CheckedConfig) -> Config:
    """Scales rope only in the `rope_scaling_layers`, and reads the published names of keys. The head is never tied."""
    layers, rope = range(config.size("num_hidden_layers")), config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope := rope or {}, Mapping):
        _check.refuse("rope_parameters", rope, "an object")
    if not isinstance(scaled := config.get("rope_scaling_layers"), list | None):
        _check.refuse("rope_scaling_layers", scaled, "a list")
    return {
        "layer_types": [SCALED if scaled is None or layer in scaled else UNSCALED for layer in layers[:MOST_LAYERS]],
        "rope_parameters": {SCALED: rope, UNSCALED: {**rope, "rope_type": "default"}},
        "rope_scaling": None,
        "rms_norm_eps": config.get("layer_norm_eps", config.get("rms_norm_eps", 1e-6)),
        "attention_bias": config.get("qkv_bias", config.get("attention_bias")),
        "tie_word_embeddings": False,
    }


_UNDER_LLAMAS_NAMES = Family(
    "Molmo2ForConditionalGeneration",
    {
        "vocab_size": 151936,
        "additional_vocab_size": 128,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 36864,
        "qk_norm_type": "qwen3",
    },
    mixer=Molmo2Attention,
    mlp=Molmo2Mlp,
    norms=_norms,
    names=Names(body="model.language_model", added_embedding=Names.embedding),
    lora_aliases={
        "self_attn.att_proj": QKV,
        "self_attn.attn_out": "self_attn.o_proj",
        "mlp.ff_proj": "mlp.up_proj mlp.gate_proj",
        "mlp.ff_out": "mlp.down_proj",
    },
    translate=_translate,
    layer_kinds=(SCALED, UNSCALED),
    biased_if={"attention_bias": ("att_proj", "v_proj")},
    rope=RopeStyle(by_layer_kind=True),
    activations=("silu", "swish", "gelu", "gelu_pytorch_tanh"),
)
MOLMO2 = replace(
    _UNDER_LLAMAS_NAMES,
    mixer=partial(Molmo2Attention, qkv="self_attn.att_proj", out="self_attn.attn_out"),
    mlp=partial(Molmo2Mlp, gate_up="mlp.ff_proj", down="mlp.ff_out", up_first=True),
    norms=partial(_norms, names=("attn_norm", "ff_norm")),
    names=Names(
        body="model.transformer",
        embedding="wte.embedding",
        added_embedding="wte.new_embedding",
        norm="ln_f",
        layers="blocks",
    ),
    respelled=_UNDER_LLAMAS_NAMES,
)
