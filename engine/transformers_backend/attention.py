"""The attention function that transformers' layers call instead of their own.

transformers then applies no mask, so a layer's window is read off the mask function that it would have used, over the
whole context, and a mask or an option that we don't implement refuses the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from engine.kernels.interface import AttentionOptions, Heads, Kernels, LayerCache, Step
from engine.types.errors import UnsupportedModel

NAME = "inference_site_rows"
# None of these changes the result. The window is the mask's, as it is for transformers' eager attention.
HARMLESS = {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "deterministic"}
MAX_HEAD_SIZE = 512

Attend = Callable[..., Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


@dataclass(frozen=True)
class AttentionCall:
    """One call of attention. Keys and values of different or odd sizes are padded with zeros to `heads.size`."""

    heads: Heads
    options: AttentionOptions
    query_scale: float  # times the kernels' own, it gives the model's


@dataclass(frozen=True)
class Mask:
    """Stands in for an attention mask, and holds the function that transformers would have made it from."""

    sees: Callable[..., Tensor]


def register() -> None:
    """Registers our attention and mask functions with transformers, under `NAME`."""

    def attend(
        module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        return _attend.get()(q, k, v, attention_mask, options), None

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, lambda mask_function, **rest: Mask(mask_function))


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Routes the layers' attention to `attend`, which gets [1, heads, rows, size] tensors.

    It returns [1, rows, heads, size].
    """
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


class AttentionRecorder:
    """Records each attention call of one forward pass over a single sequence, and refuses what we don't implement."""

    def __init__(self, rows: int, context: int) -> None:
        self.layers: list[AttentionCall] = []
        self._rows = rows
        self._context = context

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        if any(len(x) != 1 or x.ndim != 4 or x.shape[2] != self._rows for x in (q, k, v)) or k.shape[1] != v.shape[1]:
            raise UnsupportedModel("This model's attention doesn't have one key and one value for each token.")
        scaling, soft_cap, sinks = (options.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
        if options.pop("is_causal", None) is False or not isinstance(mask, Mask):
            raise UnsupportedModel("This model's attention isn't causal, or adds a mask or a bias of its own.")
        given = [name for name, value in options.items() if value is not None and value is not False]
        if unknown := [name for name in given if name not in HARMLESS and not name.startswith("output_")]:
            raise UnsupportedModel(f"This model's attention takes the option {min(unknown)}, which we don't implement.")
        if (size := -(-max(q.shape[3], v.shape[3]) // 2) * 2) > MAX_HEAD_SIZE or q.shape[1] % k.shape[1]:
            raise UnsupportedModel(f"This model's heads are larger than {MAX_HEAD_SIZE}, or grouped unevenly.")
        sinks = None if sinks is None else sinks.float().flatten().clone()
        variant = AttentionOptions(self._window(mask, q.device), soft_cap, sinks)
        scale = (q.shape[3] ** -0.5 if scaling is None else float(scaling)) * size**0.5
        self.layers.append(AttentionCall(Heads(q.shape[1], k.shape[1], size), variant, scale))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).contiguous()

    def _window(self, mask: Mask, device: torch.device) -> int | None:
        """Returns a mask's sliding window, or None if it is plainly causal.

        Raises `UnsupportedModel` if it is neither.
        """
        context, zero = self._context, torch.zeros((), dtype=torch.int64, device=device)
        keys = torch.arange(context, device=device)

        def seen(query: int) -> Tensor:
            return mask.sees(zero, zero, zero + query, keys).flatten()

        window = int(seen(context - 1).sum())
        for query in {0, 1, window - 1, window, context // 3, context // 2, context - 2} - {-1, context}:
            if not torch.equal(seen(query), (keys <= query) & (keys > query - window)):
                raise UnsupportedModel("This model's attention mask is neither causal nor a sliding window.")
        return window if window < context else None


class PagedAttention:
    """Runs one step's attention on the paged KV cache. The layers are told apart by the order of their calls."""

    def __init__(self, kernels: Kernels, calls: list[AttentionCall], cache: Sequence[LayerCache], step: Step) -> None:
        self._kernels = kernels
        self._calls = iter(zip(calls, cache, strict=True))
        self._step = step
        self._identity: dict[int, Tensor] = {}  # rotations by no angle, since the model has applied its own

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        (layer, cache), kernels, rows = next(self._calls), self._kernels, q.shape[2]
        heads, size = layer.heads, layer.heads.size
        parts = [q if abs(layer.query_scale - 1) < 1e-9 else q * layer.query_scale, k, v]
        parts = [x if x.shape[3] == size else functional.pad(x, (0, size - x.shape[3])) for x in parts]
        qkv = torch.cat([x[0].transpose(0, 1) for x in parts], dim=1).to(kernels.dtype).contiguous().view(rows, -1)
        if size not in self._identity:
            self._identity[size] = (torch.arange(size, device=q.device) < size // 2).float().repeat(rows, 1)
        out = qkv.new_empty(rows, heads.queries, size)
        kernels.rope_and_store(qkv, self._identity[size], None, self._step, cache)
        kernels.paged_attention(qkv, self._step, cache, layer.options, out.view(rows, -1))
        return out[None, :, :, : v.shape[3]].to(v.dtype).contiguous()
