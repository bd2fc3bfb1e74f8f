"""Qwen3-MoE: Qwen3 with experts, in every layer or in some."""

from dataclasses import replace

from engine.models.families.family import Config
from engine.models.families.llama import QWEN3
from engine.models.layers.experts import ExpertMlp, count_experts
from engine.models.layers.loader import Loader
from engine.models.layers.parts import FeedForward, GatedMlp
from engine.models.layers.spec import CheckedConfig, LayerSpec
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

_check = Validator(InvalidValue)


def _mlp(load: Loader, spec: LayerSpec) -> FeedForward:
    if not isinstance(dense := spec.config.get("mlp_only_layers") or [], list):
        _check.refuse("mlp_only_layers", dense, "a list")
    is_skipped = (spec.index + 1) % spec.config.size("decoder_sparse_step", 1)
    if spec.index in dense or is_skipped or not count_experts(spec, least=0):
        return GatedMlp(load, spec)
    return ExpertMlp(load, spec, normalized=bool(spec.config.get("norm_topk_prob")))


def _translate(config: CheckedConfig) -> Config:
    """Gives any window to every layer, as transformers does in this family."""
    return {"layer_types": None, "max_window_layers": 0}


QWEN3_MOE = replace(
    QWEN3,
    architecture="Qwen3MoeForCausalLM",
    defaults={
        **QWEN3.defaults,
        "head_dim": None,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    mlp=_mlp,
    translate=_translate,
)
