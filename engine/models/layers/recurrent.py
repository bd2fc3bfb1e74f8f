"""The mixer that keeps a state of fixed size for each sequence, in place of keys and values."""

from dataclasses import replace

from engine.kernels.interface import Step
from engine.kernels.operands import DeltaHeads, DeltaRule, LayerStates
from engine.models.layers.loader import Loader
from engine.models.layers.parts import Activations
from engine.models.layers.shard import own_places
from engine.models.layers.spec import LayerSpec, OwnCache, SharedKv
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

LARGEST_HEAD = 256
MOST_TAPS = 8

_check = Validator(InvalidValue)


class GatedDeltaNet:
    """Linear attention by the gated delta rule, which `DeltaRule` describes."""

    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        own, whole = load.under("linear_attn"), _read_heads(spec)
        _check.choice("hidden_act", spec.activation, ("silu",))
        value_heads, key_heads = load.shard.split_heads(whole.values, whole.keys)
        keys, values = key_heads.times(whole.key_size), value_heads.times(whole.value_size)
        self._kernels, heads = load.source.kernels, replace(whole, keys=key_heads.size, values=value_heads.size)
        self.cache: OwnCache | SharedKv = heads
        self.buffers = {"delta_inputs": heads.projected_width, "delta_outputs": values.size}
        sizes = [whole.channels, values.whole, whole.values, whole.values]
        splits = [keys, keys, values, values, value_heads, value_heads]
        self._in = own.fused("in_proj_qkv in_proj_z in_proj_b in_proj_a", sizes, spec.width, bias=False, splits=splits)
        shape, channels = (whole.channels, 1, whole.taps), splits[:3]
        self._rule = DeltaRule(
            convolution=own.floats("conv1d.weight", *shape, change=lambda one: one[:, 0][own_places(channels)].T),
            decay=own.floats("A_log", whole.values, change=lambda one: -one[value_heads.own].exp()),
            time_bias=own.floats("dt_bias", whole.values, change=lambda one: one[value_heads.own]),
            norm_weight=own.floats("norm.weight", whole.value_size),
            norm_eps=spec.norm_eps,
        )
        self._out = own.row_parallel("out_proj", spec.width, values, bias=False)

    def run(self, x: Activations, step: Step, cache: LayerStates) -> None:
        self._kernels.gated_delta(self._in(x.normed, out=x.delta_inputs), self._rule, step, cache, x.delta_outputs)
        self._out(x.delta_outputs, out=x.update)


def _read_heads(spec: LayerSpec) -> DeltaHeads:
    size = spec.config.size
    heads = DeltaHeads(
        keys=size("linear_num_key_heads"),
        values=size("linear_num_value_heads"),
        key_size=size("linear_key_head_dim", most=LARGEST_HEAD),
        value_size=size("linear_value_head_dim", most=LARGEST_HEAD),
        taps=size("linear_conv_kernel_dim", least=2, most=MOST_TAPS),
    )
    if heads.values % heads.keys:
        _check.refuse("linear_num_key_heads", heads.keys, f"a divisor of linear_num_value_heads ({heads.values})")
    return heads
