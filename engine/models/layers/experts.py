"""The MLPs that are mixtures of experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.checkpoints.experts import MOST_EXPERTS, MOST_IN_A_MODEL
from engine.kernels.operands import Experts, Gate
from engine.models.layers.loader import Loader
from engine.models.layers.parts import Activations, GatedMlp
from engine.models.layers.spec import LayerSpec

if TYPE_CHECKING:
    from torch import Tensor

MOST_CHOSEN = 32  # for one token


def count_experts(spec: LayerSpec, *, least: int = 1) -> int:
    """Returns the number of experts in a layer, which configs spell in two ways."""
    key = "num_experts" if spec.config.get("num_local_experts") is None else "num_local_experts"
    return spec.config.size(key, least=least, most=min(MOST_EXPERTS, MOST_IN_A_MODEL // len(spec.kinds)))


class ExpertMlp:
    """Gated MLPs, of which a router chooses a few for each token. `Experts` explains `gate` and `normalized`.

    `scales` names a tensor. With `bias`, the router and every projection have one.
    """

    def __init__(
        self,
        load: Loader,
        spec: LayerSpec,
        *,
        router: str = "mlp.gate",
        experts: str = "mlp.experts",
        middle_key: str = "moe_intermediate_size",
        top_k_key: str = "num_experts_per_tok",
        gate: Gate | None = None,
        normalized: bool = True,
        scales: str | None = None,
        bias: bool = False,
    ) -> None:
        count, middle = count_experts(spec), load.shard.split(spec.config.size(middle_key))
        top_k = spec.config.size(top_k_key, most=min(count, MOST_CHOSEN))
        kernels, self._logits = load.source.kernels, f"router_logits_{count}"
        self.buffers, self.scratch = {self._logits: count}, top_k * (3 * middle.size + 2 * spec.width)
        self.unchosen = (count - top_k) * 3 * middle.whole * spec.width
        self._router = load.as_role("exact").linear(router, count, spec.width, bias=bias)
        gate_up, down = load.under(experts).experts(count, middle, spec.width, bias=bias)
        self._mix = load.summing(lambda *arguments: kernels.mix_experts(*arguments))
        self._experts = Experts(
            gate_up=gate_up,
            down=down,
            count=count,
            middle=middle.size,
            top_k=top_k,
            gate=gate or spec.activation,
            normalized=normalized,
            scales=load.floats(scales, count) if scales else None,
        )

    def run(self, x: Activations) -> None:
        self.route(x, x.normed)
        self.mix(x, out=x.update)

    def route(self, x: Activations, rows: Tensor) -> None:
        """Scores the experts for these rows."""
        self._router(rows, out=x[self._logits])

    def mix(self, x: Activations, out: Tensor) -> None:
        """Runs `x.normed` through the experts that `route` favoured."""
        self._mix(x.normed, x[self._logits], self._experts, out)


class SharedExpertMlp:
    """Routed experts, plus one that every token goes through, which is weighted by a sigmoid gate of its own."""

    def __init__(self, load: Loader, spec: LayerSpec) -> None:
        self._kernels, self._routed = load.source.kernels, ExpertMlp(load, spec)
        self._shared = GatedMlp(
            load,
            spec,
            gate_up="mlp.shared_expert.gate_proj mlp.shared_expert.up_proj",
            down="mlp.shared_expert.down_proj",
            middle=spec.config.size("shared_expert_intermediate_size"),
        )
        self._gate = load.as_role("exact").linear("mlp.shared_expert_gate", 1, spec.width, bias=False)
        self.buffers = self._routed.buffers | self._shared.buffers | {"shared_gate": 1, "routed": spec.width}
        self.scratch, self.unchosen = self._routed.scratch, self._routed.unchosen

    def run(self, x: Activations) -> None:
        self._shared.run(x)
        self._kernels.multiply(x.update, self._gate(x.normed, out=x.shared_gate), sigmoid=True)
        self._routed.route(x, x.normed)
        self._routed.mix(x, out=x.routed)
        self._kernels.add(x.routed, x.update)
