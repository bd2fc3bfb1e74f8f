"""Gemma 4. Its whole layers have larger heads than its sliding ones, and its small models share caches between layers.

Those also give each layer an embedding of its own for each token. Some larger ones have experts beside each MLP.
"""

from dataclasses import replace

from engine.kernels.interface import Norm, Step
from engine.models.families import gemma3
from engine.models.families.family import ATTENTION, Config, Family, Names, layer_types
from engine.models.layers.attention import QK_NORMS, Attention
from engine.models.layers.experts import ExpertMlp
from engine.models.layers.loader import Loader
from engine.models.layers.modules import Linear, NormLayer
from engine.models.layers.parts import Activations, FeedForward, GatedMlp, SandwichNorms, ScaledEmbeddings
from engine.models.layers.spec import FULL, SLIDING, CheckedConfig, LayerSpec, SharedKv
from engine.models.rope import RopeStyle
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
SHARED_LAYERS_OWN = r"model\.layers\.\d+\.self_attn\.(k_proj|v_proj|k_norm)\..*"  # published, and never used

_check = Validator(InvalidValue)


def _cache_owner(spec: LayerSpec) -> int:
    """Returns the layer whose keys and values this one attends to: itself, or the last of its kind that has any."""
    owners = len(spec.kinds) - (shared := spec.config.size("num_kv_shared_layers", least=0, most=len(spec.kinds)))
    if spec.index < owners:
        return spec.index
    if spec.kind not in spec.kinds[:owners]:
        _check.refuse("num_kv_shared_layers", shared, f"few enough to leave a {spec.kind} layer with a cache")
    return max(index for index in range(owners) if spec.kinds[index] == spec.kind)


def _layer_input_width(spec: LayerSpec) -> int:
    return spec.config.size("hidden_size_per_layer_input", 0, least=0)


class Gemma4Attention(Attention):
    """Attention whose values are normalised too. They may come from the keys' projection, or from another layer."""

    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        self._is_shared = (owner := _cache_owner(spec)) != spec.index
        super().__init__(load, spec, qk_norms=QK_NORMS[: 1 if self._is_shared else 2], scale=1)
        self._norms.append(Norm(load.ones(spec.heads.size), spec.norm_eps))
        if self._is_shared:
            self.cache = SharedKv(owner)

    def _load_qkv(self, load: Loader, modules: str) -> Linear:
        spec, (queries, keys, _) = self._spec, self._sizes
        if self._is_shared:
            wanted, order = 1, self._turned(0, queries)
        elif spec.kind == FULL and spec.config.get("attention_k_eq_v"):
            wanted, order = 2, [*self._turned(0, queries + keys), *range(queries, queries + keys)]
        else:
            return super()._load_qkv(load, modules)
        stored, splits = " ".join(modules.split()[:wanted]), self._splits[: 1 if self._is_shared else 3]
        bias = spec.has_bias(stored)
        return load.fused(stored, self._sizes[:wanted], spec.width, bias=bias, order=order, splits=splits)


class Gemma4Experts:
    """Experts beside a dense MLP. They and their router each normalise the residual for themselves."""

    def __init__(self, load: Loader, spec: LayerSpec, dense: GatedMlp) -> None:
        self._kernels, self._dense = load.source.kernels, dense
        self._experts = ExpertMlp(
            load,
            spec,
            router="router.proj",
            experts="experts",
            top_k_key="top_k_experts",
            scales="router.per_expert_scale",
        )
        scale = load.floats("router.scale", spec.width, change=lambda stored: stored * spec.width**-0.5)
        self._before_router = NormLayer(self._kernels, Norm(scale, spec.norm_eps))
        self._before_experts = spec.norm(load, "pre_feedforward_layernorm_2")
        self._after_dense, self._after_experts = (spec.norm(load, f"post_feedforward_layernorm_{i}") for i in (1, 2))
        self.buffers = dense.buffers | self._experts.buffers | {"routed": spec.width}
        self.scratch, self.unchosen = self._experts.scratch, self._experts.unchosen

    def run(self, x: Activations) -> None:
        self._dense.run(x)
        self._after_dense(x.update, out=x.update)
        self._experts.route(x, self._before_router(x.residual, out=x.normed))
        self._before_experts(x.residual, out=x.normed)
        self._experts.mix(x, out=x.routed)
        self._kernels.add(self._after_experts(x.routed, out=x.routed), x.update)


def _mlp(load: Loader, spec: LayerSpec) -> FeedForward:
    is_wide = bool(spec.config.get("use_double_wide_mlp")) and _cache_owner(spec) != spec.index
    dense = GatedMlp(load, spec, middle=spec.config.size("intermediate_size") * (1 + is_wide))
    return Gemma4Experts(load, spec, dense) if spec.config.get("enable_moe_block") else dense


class LayerEmbeddings(ScaledEmbeddings):
    """Also writes every layer's own input, side by side: a row of a second table, plus a projection of the first's."""

    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        super().__init__(load, spec)
        self._width, tokens = _layer_input_width(spec), spec.config.size("vocab_size")
        if (rows := spec.config.size("vocab_size_per_layer_input")) < tokens:
            _check.refuse("vocab_size_per_layer_input", rows, f"at least vocab_size ({tokens})")
        total = len(spec.kinds) * self._width
        self.buffers = {"layer_inputs": total, "layer_rows": total}
        self._table = load.embedding({"embed_tokens_per_layer.weight": rows}, total)
        self._projection = load.linear("per_layer_model_projection", total, spec.width, bias=False)
        self._norm = load.rms_norm("per_layer_projection_norm", self._width, spec.norm_eps)

    def run(self, x: Activations, step: Step) -> None:
        by_layer = self._projection(x.residual, out=x.layer_inputs).view(-1, self._width)  # before they are scaled
        super().run(x, step)
        self._norm(by_layer, out=by_layer)
        self._table.embed(step.token_ids, x.layer_rows)
        self._kernels.scale(x.layer_rows, self._width**0.5)
        self._kernels.add(x.layer_rows, x.layer_inputs)
        self._kernels.scale(x.layer_inputs, 0.5**0.5)


class Gemma4Norms(SandwichNorms):
    """Gemma 3's norms. After the MLP, it also mixes in the layer's own input, and scales the layer's output."""

    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        super().__init__(load, spec, **gemma3.NORMS)
        self._kernels, self._spec, self._width = load.source.kernels, spec, _layer_input_width(spec)
        stored = load.read("layer_scalar", 1)
        self._factor = 1.0 if stored is None else float(stored)
        if self._width:
            self.buffers = {"layer_gates": self._width}
            self._gate = load.linear("per_layer_input_gate", self._width, spec.width, bias=False)
            self._projection = load.linear("per_layer_projection", spec.width, self._width, bias=False)
            self._after_input = spec.norm(load, "post_per_layer_input_norm")

    def after_mlp(self, x: Activations) -> None:
        super().after_mlp(x)
        if self._width:
            first, gelu = self._spec.index * self._width, self._spec.activation
            assert gelu != "silu"
            self._kernels.add(x.update, x.residual)
            self._gate(x.residual, out=x.layer_gates, gelu=gelu)
            self._kernels.multiply(x.layer_gates, x.layer_inputs[:, first : first + self._width])
            self._after_input(self._projection(x.layer_gates, out=x.update), out=x.update)
        if self._factor != 1:
            self._kernels.scale(x.residual, self._factor)
            self._kernels.scale(x.update, self._factor)


def _translate(config: CheckedConfig) -> Config:
    """Makes the last layer a whole one, and gives the whole layers their heads."""
    if config.get("use_bidirectional_attention") == "all":
        _check.refuse("use_bidirectional_attention", "all", "vision or null")
    if not isinstance(kinds := layer_types(config, 6, SLIDING), list):
        _check.refuse("layer_types", kinds, "a list")
    kinds, heads = [*kinds[:-1], FULL], {"head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        heads["num_key_value_heads"] = config["num_global_key_value_heads"]
    by_layer = config.get("per_layer_config", {str(i): heads for i, kind in enumerate(kinds) if kind == FULL})
    ropes = config.get("rope_parameters") or ROPES
    return {"layer_types": kinds, "per_layer_config": by_layer, "rope_parameters": ropes}


GEMMA4_TEXT = Family(
    "Gemma4ForCausalLM",
    {
        **gemma3.GEMMA3_TEXT.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
    },
    mixer=Gemma4Attention,
    mlp=_mlp,
    norms=Gemma4Norms,
    inputs=lambda load, spec: (LayerEmbeddings if _layer_input_width(spec) else ScaledEmbeddings)(load, spec),
    names=Names(unread=(SHARED_LAYERS_OWN,)),
    translate=_translate,
    biased_if={"attention_bias": ATTENTION},
    has_sliding_window=True,
    rope=RopeStyle(partial=True, by_layer_kind=True),
    activation_key="hidden_activation",
    activations=gemma3.GEMMA3_TEXT.activations,
    caps_logits=True,
)
GEMMA4 = replace(
    GEMMA4_TEXT,
    architecture="Gemma4ForConditionalGeneration",
    names=Names(
        other_prefixes=(("model.language_model.", "model."),),
        unread=(SHARED_LAYERS_OWN, r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\..*"),
    ),
    is_nested=True,
)
