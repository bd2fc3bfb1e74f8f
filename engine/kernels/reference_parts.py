"""The arithmetic of gates, routing and recurrent layers, for the reference kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.interface import NO_SLOT
from engine.kernels.operands import ClampedSwiglu, DeltaRule, Experts, Gate, Gelu, LayerStates, LoraUpdate, StateSpan


@dataclass(frozen=True)
class LoraSlots:
    """The adapters of one linear layer."""

    sections: list[int]
    updates: list[list[LoraUpdate | None]]  # by slot and section


def gelu(x: Tensor, kind: Gelu) -> Tensor:
    if kind == "quick":
        return x * (1.702 * x).sigmoid()
    return functional.gelu(x, approximate="tanh" if kind == "tanh" else "none")


def gated(gate_up: Tensor, kind: Gate) -> Tensor:
    """Returns the second half of each row, gated by the first."""
    gate, up = gate_up.chunk(2, dim=-1)
    if isinstance(kind, ClampedSwiglu):
        gate = gate.clamp(max=kind.limit)
        return gate * (kind.alpha * gate).sigmoid() * (up.clamp(-kind.limit, kind.limit) + 1)
    return (functional.silu(gate) if kind == "silu" else gelu(gate, kind)) * up


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Returns each row's experts and their weights, both [rows, top_k]."""
    ranked, order = logits.float().sort(dim=1, descending=True, stable=True)
    chosen, weights = order[:, : experts.top_k], ranked[:, : experts.top_k if experts.normalized else None].softmax(1)
    return chosen, weights[:, : experts.top_k] * (1 if experts.scales is None else experts.scales[chosen])


def gated_delta(projected: Tensor, rule: DeltaRule, span: StateSpan, states: LayerStates) -> Tensor:
    """Runs one sequence's rows token by token, stores its states, and returns the outputs."""
    heads, is_new = states.heads, span.source == NO_SLOT
    state, recent = (
        torch.zeros_like(one[0]) if is_new else one[span.source] for one in (states.matrices, states.recent)
    )
    inputs, gates, b, a = projected.split([heads.channels, heads.values * heads.value_size, *[heads.values] * 2], dim=1)
    inputs = torch.cat([recent, inputs])
    mixed = functional.silu((inputs.unfold(0, heads.taps, 1) * rule.convolution.T).sum(2))
    both, values = mixed.tensor_split([2 * heads.keys * heads.key_size], dim=1)
    both = both.unflatten(1, (2, heads.keys, -1)).repeat_interleave(heads.values // heads.keys, dim=2)
    queries, keys = (both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6)).unbind(1)
    values, decays = (
        values.unflatten(1, (heads.values, -1)),
        (rule.decay * functional.softplus(a + rule.time_bias)).exp(),
    )
    out = torch.empty_like(values)
    for row, key in enumerate(keys):
        state = state * decays[row, :, None, None]
        change = b[row, :, None].sigmoid() * (values[row] - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * change[:, None]
        out[row] = torch.einsum("hk,hkv->hv", queries[row] * heads.key_size**-0.5, state)
        for slot, after in ((span.checkpoint, span.checkpoint_rows), (span.target, span.rows)):
            if slot != NO_SLOT and after == row + 1:
                states.matrices[slot], states.recent[slot] = state, inputs[after : after + heads.taps - 1]
    normed = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + rule.norm_eps) * rule.norm_weight
    return normed.flatten(1) * functional.silu(gates)
