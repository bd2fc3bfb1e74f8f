"""Compares a model on packed, chunked rows with its own forward pass in float32, before it answers anyone."""

import random
from array import array
from typing import Any

import torch
from torch import Tensor

from engine.kernels.interface import BLOCK_SIZE
from engine.models.cache_spec import CacheSize
from engine.runner.buffers import StepBuffer, StepShape
from engine.scheduling.sequence import Chunk, Sequence
from engine.transformers_backend.model import TransformersModel
from engine.transformers_backend.precision import Reference, drift
from engine.transformers_backend.states import state_bytes
from engine.types.errors import UnsupportedModel
from engine.types.params import SamplingParams

CHUNKS = ((3, 1, 1, 6), (1, 4, 2, 1), (5, 26, 1, 4))  # of three sequences, step by step
TRIES = 3  # a tie between two experts may fall either way, but not with every choice of tokens
FLOAT32_TOLERANCE = 1e-3  # of the worst row's error, relative to the spread of its logits
NARROW_TOLERANCE = 0.08  # of the median row's: 16 bits round far more, and tip many such ties
LEAST_TOLERANCE = 0.02  # of the same, where a reference shows how much the dtype rounds


def probe_prompts(vocab_size: int, context: int) -> list[list[list[int]]]:
    """Returns the three random prompts of each try."""
    choosers = map(random.Random, range(TRIES))
    return [[one.choices(range(vocab_size), k=min(sum(sizes), context)) for sizes in CHUNKS] for one in choosers]


def probe(model: TransformersModel, vocab_size: int, context: int, reference: Reference | None) -> int:
    """Checks a model's logits on packed rows, and returns the bytes of a sequence's recurrent state.

    Raises `UnsupportedModel` if our rows are much further from the reference than transformers' own are in the same
    dtype. Otherwise any distance is the dtype's, and too much raises `PrecisionError`.
    """
    exact, drifts = model.kernels.cache_dtype == torch.float32, []
    _check_positions(model, vocab_size, context)
    for index, prompts in enumerate(probe_prompts(vocab_size, context)):
        sequences = [Sequence("", 0, SamplingParams(), array("i", prompt), len(prompt), context) for prompt in prompts]
        original = torch.cat([model.unpacked_logits(prompt) for prompt in prompts]).float().cpu()
        if original.shape[1] != vocab_size:
            raise UnsupportedModel(f"This model gives {original.shape[1]} logits for {vocab_size} tokens.")
        got, expected = _packed(model, sequences).float().cpu(), reference.logits[index] if reference else original
        largest_state = max(state_bytes(model.states.by_sequence.pop(sequence, None)) for sequence in sequences)
        usable = ~(expected <= torch.finfo(model.kernels.dtype).min)  # some models rule tokens out
        if exact:
            error, tolerance = float(_errors(got, original, usable).max()), FLOAT32_TOLERANCE
        else:
            error, rounding = (float(_errors(one, expected, usable).median()) for one in (got, original))
            tolerance = max(3 * rounding, LEAST_TOLERANCE) if reference else NARROW_TOLERANCE
        if error <= tolerance:  # both are infinite if the dtype overflows
            drifts.append(drift(got, expected))
            if reference is None or drifts[-1] <= reference.limit:
                return largest_state
    if reference and drifts:
        raise reference.refusal(min(drifts))
    raise UnsupportedModel(
        f"In a batch and in chunks, this model's logits differ from transformers' own by {error:.1%} of their spread. "
        "Its layers mix tokens in some way that we don't implement."
    )


def _errors(logits: Tensor, expected: Tensor, usable: Tensor) -> Tensor:
    """Returns each row's error relative to its spread, or infinity. A shift of a whole row counts for nothing."""

    def spread(rows: Tensor) -> Tensor:
        mean = rows.where(usable, 0).sum(1, keepdim=True) / usable.sum(1, keepdim=True)
        return (rows - mean).where(usable, 0).norm(dim=1)

    return (spread(logits - expected) / spread(expected)).nan_to_num(torch.inf, torch.inf)


def _check_positions(model: TransformersModel, vocab_size: int, context: int) -> None:
    """Refuses a model that doesn't count its positions from zero.

    Both passes run the same code, so this sees an offset that is too slight for the probe's tolerance.
    """
    prompt = random.Random(0).choices(range(vocab_size), k=min(8, context))
    from_zero = torch.arange(len(prompt), device=model.kernels.device)[None]
    own, again, ours = (model.unpacked_logits(prompt, **given) for given in ({}, {}, {"position_ids": from_zero}))
    if torch.equal(own, again) and not torch.allclose(own, ours, 0, 1e-5):  # overflow or chance would prove nothing
        raise UnsupportedModel("This model doesn't count its positions from zero.")


def _packed(model: TransformersModel, sequences: list[Sequence]) -> Tensor:
    """Returns the sequences' logits, computed together in the steps that `CHUNKS` lays out."""
    rows, each = sum(map(sum, CHUNKS)), -(-max(map(sum, CHUNKS)) // BLOCK_SIZE)
    blocks, device, span_rows = each * len(sequences), model.kernels.device, model.cache.span_rows(model.kernels)
    largest = StepShape(rows, rows, rows)
    buffer = StepBuffer(
        device, largest=largest, sequences=len(sequences), context=each * BLOCK_SIZE, span_rows=span_rows
    )
    cache: list[Any] = model.cache.allocate(model.kernels, CacheSize((blocks,)))
    hidden = {sequence: list[Tensor]() for sequence in sequences}
    for place, sequence in enumerate(sequences):
        sequence.tables = [list(reversed(range(place, blocks, len(sequences))))]
    for sizes in zip(*CHUNKS, strict=True):
        ends = [min(one.computed + size, one.length) for one, size in zip(sequences, sizes, strict=True)]
        chunks = [
            Chunk(one, one.computed, end, False) for one, end in zip(sequences, ends, strict=True) if end > one.computed
        ]
        if not chunks:
            break
        buffer.fill(chunks, shape := buffer.shape_of(chunks), torch.empty(0), {})
        parts = model.run(buffer.view(shape), chunks, cache).split([chunk.rows for chunk in chunks])
        for chunk, part in zip(chunks, parts, strict=True):
            hidden[chunk.sequence].append(part)
            chunk.sequence.computed = chunk.end
    return model.project(torch.cat([part for parts in hidden.values() for part in parts]))
