"""The decoder that every family shares. It computes only through the kernel interface, so a step can be captured."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.interface import AttentionOptions, Kernels, LayerCache, Matrix, Norm, Step
from engine.models.spec import DecoderSpec


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None
    options: AttentionOptions
    attention_out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix
    update_norms: tuple[Norm, Norm] | None  # on what attention and the MLP add to the residual


@dataclass(frozen=True)
class Activations:
    """The buffers that every layer reuses, each [rows, width]."""

    residual: Tensor
    normed: Tensor
    update: Tensor  # what a block adds to the residual
    rotations: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor

    @classmethod
    def allocate(cls, spec: DecoderSpec, kernels: Kernels, rows: int) -> "Activations":
        def buffer(width: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
            return torch.zeros(rows, width, dtype=dtype, device=kernels.device)

        return cls(
            residual=buffer(spec.width),
            normed=buffer(spec.width),
            update=buffer(spec.width),
            rotations=buffer(spec.heads.size, torch.float32),
            qkv=buffer(spec.heads.qkv_width),
            attended=buffer(spec.heads.queries * spec.heads.size),
            gate_up=buffer(2 * spec.mlp_width),
            gated=buffer(spec.mlp_width),
        )

    def first(self, rows: int) -> "Activations":
        return Activations(*(buffer[:rows] for buffer in vars(self).values()))


@dataclass(frozen=True)
class Decoder:
    spec: DecoderSpec
    kernels: Kernels
    embedding: Matrix
    rotations: Tensor  # [positions, head size]
    axes: Tensor  # [head size]: which of a token's time, row and column each of those follows
    layers: tuple[Layer, ...]
    norm: Norm
    head: Matrix

    def forward(self, step: Step, cache: Sequence[LayerCache], buffers: Activations, logits: Tensor) -> None:
        """Store every row's keys and values, and write the logits of the rows that sample. `project` gives others'."""
        x = buffers.first(len(step.token_ids))
        self.embed(step, x)
        self.run_layers(step, cache, x, logits)

    def embed(self, step: Step, x: Activations) -> None:
        self.kernels.embed(step.token_ids, self.embedding, x.residual)
        self.kernels.gather(self.rotations, step.positions, x.rotations)

    def run_layers(
        self, step: Step, cache: Sequence[LayerCache], x: Activations, logits: Tensor, extras: Sequence[Tensor] = ()
    ) -> None:
        """Each of `extras` is added to the output of one of the first layers."""
        kernels = self.kernels
        for index, layer in enumerate(self.layers):
            kernels.add_rms_norm(x.update if index else None, x.residual, layer.attention_norm, x.normed)
            kernels.linear(x.normed, layer.qkv, x.qkv)
            kernels.rope_and_store(x.qkv, x.rotations, layer.qk_norms, step, cache[index])
            kernels.attention(x.qkv, step, cache[index], layer.options, x.attended)
            kernels.linear(x.attended, layer.attention_out, x.update)
            if layer.update_norms:
                kernels.add_rms_norm(None, x.update, layer.update_norms[0], x.update)
            kernels.add_rms_norm(x.update, x.residual, layer.mlp_norm, x.normed)
            kernels.linear(x.normed, layer.gate_up, x.gate_up)
            kernels.gated_silu(x.gate_up, x.gated)
            kernels.linear(x.gated, layer.down, x.update)
            if layer.update_norms:
                kernels.add_rms_norm(None, x.update, layer.update_norms[1], x.update)
            if index < len(extras):
                kernels.add(extras[index], x.residual)
        kernels.add_rms_norm(x.update, x.residual, self.norm, x.normed)
        if samples := len(step.sample_rows):
            kernels.gather(x.normed, step.sample_rows, x.update[:samples])
            self.project(x.update[:samples], logits[:samples])

    def project(self, normed: Tensor, logits: Tensor) -> None:
        self.kernels.linear(normed, self.head, logits)
