"""Reads a GGUF model's tensors one at a time, under transformers' names and with their rows in transformers' order."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.checkpoints.experts import MOST_EXPERTS, MOST_IN_A_MODEL
from engine.checkpoints.gguf.architectures import ARCHITECTURES, read_architecture
from engine.checkpoints.gguf.blocks import FLOATS, QUANTIZED
from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.gguf.config import ROPE_TENSORS, read_config
from engine.checkpoints.weights import HARMLESS, Shapes, some_names

if TYPE_CHECKING:
    from torch import Tensor

    from engine.checkpoints.gguf.header import Entry
    from engine.kernels.weights import GroupedWeight

CHUNK_VALUES = 2**19  # that are unpacked at once, so that temporaries stay in the processor's cache

MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.*.gate_proj",  # these are stacked
    "ffn_up_exps": "mlp.experts.*.up_proj",
    "ffn_down_exps": "mlp.experts.*.down_proj",
}

_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)")


class GgufWeights:
    """A GGUF model's tensors. Making one reads only the headers, which it can before the download."""

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._contents = contents = checkpoint.contents
        self._head_size = read_config(contents, with_scaling=False)["head_dim"]
        self._architecture = ARCHITECTURES[read_architecture(contents)]
        self._names: dict[str, str] = {}
        self._entries: dict[str, Entry] = {}  # whose starts are within the stored tensors
        for name, (_, entry) in contents.tensors.items():
            if name not in ROPE_TENSORS:
                for ours, part in _unstack(_respell(name, LAYER_MODULES | {**self._architecture.modules}), entry):
                    self._names[ours], self._entries[ours] = name, part
            if len(self._names) > 8 * MOST_IN_A_MODEL:
                raise contents.refusal(f"it has more than {MOST_IN_A_MODEL} experts")
        self.shapes: Shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.packed_bytes = {
            name: QUANTIZED[entry.kind].packed_bytes(math.prod(entry.shape))
            for name, entry in self._entries.items()
            if entry.kind in QUANTIZED
        }

    @property
    def bytes_per_value(self) -> float:
        """The mean size of a value, among those that are stored as floats."""
        floats = [entry for entry in self._entries.values() if entry.kind in FLOATS]
        return sum(entry.size for entry in floats) / max(sum(math.prod(entry.shape) for entry in floats), 1)

    def expect(self, shapes: Shapes, harmless: re.Pattern[str] = HARMLESS) -> None:
        """Raises `UnsupportedModel` unless the files hold just these tensors, and `harmless` ones."""
        refusal = self._contents.refusal
        for name in sorted(self.shapes.keys() & shapes.keys()):
            if (shape := self.shapes[name]) != shapes[name]:
                raise refusal(f"{self._names[name]} has the shape {shape}, and the config calls for {shapes[name]}")
        if missing := shapes.keys() - self.shapes.keys():
            raise refusal(f"it lacks tensors that its config calls for: {some_names(missing)}")
        if extra := [
            self._names[name][:100] for name in self.shapes.keys() - shapes.keys() if not harmless.fullmatch(name)
        ]:
            raise refusal(f"it has tensors that its config doesn't explain: {some_names(extra)}")

    def read(self, name: str) -> Tensor | GroupedWeight:
        """Returns one tensor, or a quantized matrix. Raises `LoadError` if it is damaged."""
        import torch  # which a node does without, as it only sizes weights

        from engine.kernels.weights import GroupedWeight

        kind, shape, start, size = self._entries[name]
        places = self._row_places(name)
        if kind in FLOATS:
            data = self._contents.read(self._names[name], start, size)
            values = torch.frombuffer(data, dtype=getattr(torch, FLOATS[kind])).view(shape)
            if self._architecture.norm_offset and name.endswith("norm.weight"):
                return values.float() - self._architecture.norm_offset
            return values if places is None else values[torch.from_numpy(places.argsort())]
        layout = QUANTIZED[kind]
        fields: dict[str, Any] = {key: torch.from_numpy(one) for key, one in self._unpack(name, places).items()}
        for key in fields.keys() & {"scales", "offsets"}:
            fields[key] = fields[key].view(getattr(torch, layout.scale_dtype))
            if not all(extreme.isfinite() for extreme in fields[key].aminmax()):
                raise self._contents.refusal(f"{self._names[name]} is damaged, with a scale that is infinite or NaN")
        numbers = {key: getattr(layout, key) for key in ("bits", "zero", "table", "block", "group")}
        weight = GroupedWeight(**fields, **numbers)
        return weight if len(shape) == 2 else weight.dequantize().view(shape)

    def _unpack(self, name: str, places: np.ndarray | None) -> dict[str, np.ndarray]:
        """Returns the fields of a quantized tensor, with each stored row at its place."""
        kind, shape, start, size = self._entries[name]
        rows, step = math.prod(shape[:-1]), max(CHUNK_VALUES // shape[-1], 1)
        row_bytes, fields = size // rows, {}
        for first in range(0, rows, step):
            count = min(step, rows - first)
            chosen = slice(first, first + count)
            data = self._contents.read(self._names[name], start + first * row_bytes, count * row_bytes)
            for key, part in QUANTIZED[kind].read(data).items():
                if key not in fields:
                    fields[key] = np.empty((rows, part.size // count), part.dtype)
                fields[key][chosen if places is None else places[chosen]] = part.reshape(count, -1)
        return fields

    def _row_places(self, name: str) -> np.ndarray | None:
        """Returns where each stored row belongs, if they move.

        In Llama's files rope turns neighbouring channels together, and in transformers the two halves of a head.
        """
        if not self._architecture.pairs_adjacent or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return None
        rows = np.arange(self.shapes[name][0])
        if len(rows) % self._head_size or self._head_size % 2:
            raise self._contents.refusal(f"{self._names[name]} isn't made of heads of {self._head_size} channels")
        return rows.reshape(-1, 2, self._head_size // 2).swapaxes(1, 2).reshape(-1)


def _unstack(name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Yields each expert's part of a stacked tensor, and any other tensor whole."""
    if ".experts.*." not in name or len(entry.shape) < 2 or entry.shape[0] > MOST_EXPERTS:
        yield name, entry._replace(start=0)
        return
    size = entry.size // entry.shape[0]
    for index in range(entry.shape[0]):
        yield name.replace("*", str(index)), entry._replace(shape=entry.shape[1:], start=index * size, size=size)


def _respell(name: str, layer_modules: Mapping[str, str]) -> str:
    """Returns a tensor's name as transformers spells it. An unknown one gets a name that no model asks for."""
    module, _, kind = name.rpartition(".")
    if (inside := _IN_LAYER.fullmatch(module)) and inside[2] in layer_modules:
        return f"model.layers.{inside[1]}.{layer_modules[inside[2]]}.{kind}".replace("sinks.weight", "sinks")
    return f"{MODULES[module]}.{kind}" if module in MODULES else f"gguf.{name}"
