"""Compares a model on packed, chunked rows with its stock forward pass, before it answers anyone."""

import random
from array import array

import torch
from torch import Tensor

from engine.errors import UnsupportedModel
from engine.execution.buffers import Shape, StepBuffer
from engine.general.model import StockModel
from engine.general.states import state_bytes
from engine.kernels.interface import BLOCK_SIZE
from engine.params import SamplingParams
from engine.scheduling.sequence import Chunk, Sequence

CHUNKS = ((3, 1, 1, 6), (1, 4, 2, 1), (5, 26, 1, 4))  # of three sequences, step by step
TRIES = 3  # a tie between two experts may fall either way, but not with every choice of tokens
FLOAT32_TOLERANCE = 1e-3  # of the worst row's error, relative to the spread of its logits
NARROW_TOLERANCE = 0.08  # of the median row's: 16 bits round far more, and tip many such ties


def probe(model: StockModel, vocab_size: int, context: int) -> int:
    """Raises `UnsupportedModel`. Returns the bytes of a sequence's recurrent state."""
    exact = model.kernels.cache_dtype == torch.float32
    if model.kernels.dtype == torch.float32:
        _check_positions(model, vocab_size, context)
    for seed in range(TRIES):
        chooser = random.Random(seed)
        prompts = [chooser.choices(range(vocab_size), k=min(sum(sizes), context)) for sizes in CHUNKS]
        sequences = [Sequence("", 0, SamplingParams(), array("i", prompt), len(prompt), context) for prompt in prompts]
        expected, got = torch.cat([model.stock_logits(prompt) for prompt in prompts]).float(), _packed(model, sequences)
        if expected.shape[1] != vocab_size:
            raise UnsupportedModel(f"This model gives {expected.shape[1]} logits for {vocab_size} tokens.")
        usable = expected > torch.finfo(model.kernels.dtype).min  # some models rule tokens out
        expected, got = expected.where(usable, 0), got.float().where(usable, 0)
        errors = (got - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)
        if (error := float(errors.max() if exact else errors.median())) <= (
            FLOAT32_TOLERANCE if exact else NARROW_TOLERANCE
        ):
            return max(state_bytes(sequence.state) for sequence in sequences)
    raise UnsupportedModel(
        f"In a batch and in chunks, this model's logits differ from transformers' own by {error:.1%} of their spread. "
        "Its layers mix tokens in some way that we don't implement."
    )


def _check_positions(model: StockModel, vocab_size: int, context: int) -> None:
    """Both passes run the same code, so this sees an offset that is too slight for the probe's tolerance."""
    prompt = random.Random(0).choices(range(vocab_size), k=min(8, context))
    from_zero = torch.arange(len(prompt), device=model.kernels.device)[None]
    if not torch.allclose(model.stock_logits(prompt), model.stock_logits(prompt, position_ids=from_zero), 0, 1e-5):
        raise UnsupportedModel("This model doesn't count its positions from zero.")


def _packed(model: StockModel, sequences: list[Sequence]) -> Tensor:
    rows, each = sum(map(sum, CHUNKS)), -(-max(map(sum, CHUNKS)) // BLOCK_SIZE)
    blocks, device = each * len(sequences), model.kernels.device
    buffer = StepBuffer(device, largest=Shape(rows, rows, rows), max_blocks=blocks, span_rows=model.span_rows)
    cache, hidden = model.new_cache(blocks), {sequence: list[Tensor]() for sequence in sequences}
    for place, sequence in enumerate(sequences):
        sequence.blocks = list(reversed(range(place, blocks, len(sequences))))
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
