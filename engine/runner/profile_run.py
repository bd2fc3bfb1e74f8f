"""Profile runs: made-up steps that measure memory and compile kernels before any request.

They write only to block 0, and to the first slot for states.
"""

from array import array

import torch

from engine.kernels.interface import BLOCK_SIZE, NO_SLOT
from engine.models.vision.tower import Tower
from engine.multimodal.processor import TileShape
from engine.runner.multimodal import MultimodalEmbeddings
from engine.runner.runner import Runner
from engine.scheduling.sequence import Chunk, Sequence, StateSlots
from engine.types.messages import Grid, Media, Pixels, Prompt, Tile
from engine.types.params import USUAL_LOGPROBS, SamplingParams


def dummy_run(runner: Runner, chunks: list[Chunk]) -> None:
    """Runs a made-up step to its end, and frees what the runner kept for its sequences."""
    runner.launch(chunks).read()
    for chunk in chunks:
        runner.free(chunk.sequence)


def worst_case(runner: Runner) -> list[Chunk]:
    """Returns a step with as many rows and sequences as one can have, each with the costliest sampling."""
    limits = runner.limits
    each, longer = divmod(min(limits.token_budget, limits.max_sequences * limits.context), limits.max_sequences)
    chunks = [_chunk(runner, each + (i < longer)) for i in range(limits.max_sequences)]
    if runner.keeps_own_states:  # such layers run sequence by sequence, so their workspace goes by the longest chunk
        longest = min(limits.token_budget - limits.max_sequences + 1, limits.context)
        chunks = [*(_chunk(runner, 1) for _ in chunks[1:]), _chunk(runner, longest)]
    if limits.unsplit:
        chunks[-1] = _chunk(runner, limits.unsplit)
        chunks[-1].sequence.bidirectional = (((0, limits.unsplit),),)
    return chunks


def encode_beside_a_step(runner: Runner, tower: Tower | None, shape: TileShape) -> None:
    """Encodes the largest tile, with a worst-case step whenever the tower holds more memory than before.

    A paused tower keeps its activations, so that is when memory peaks.
    """
    if tower is None:
        return
    frames, (width, height), facts = shape
    pixels = Pixels(bytes(3 * width * height), "uint8", height, width, (0,) * 3, (1,) * 3)
    most = -1
    for _ in tower.encode(Tile((pixels,) * frames, facts)):
        if torch.cuda.memory_allocated() > most:
            chunks = worst_case(runner)
            runner.embeddings |= {chunk.sequence: _blank_picture(chunk.end, tower) for chunk in chunks}
            dummy_run(runner, chunks)
            most = torch.cuda.memory_allocated()


def each_kind_of_step(runner: Runner) -> list[list[Chunk]]:
    """Returns steps that decode and that read prompts, few and many. Attention is compiled apart for each."""
    limits = runner.limits
    decoding = [_chunk(runner, 1) for _ in range(limits.max_sequences)]
    return [decoding[:1], decoding, [_chunk(runner, min(2, limits.token_budget, limits.context))], worst_case(runner)]


def _blank_picture(tokens: int, tower: Tower) -> MultimodalEmbeddings:
    item = Media("image", "", 0, tokens, tuple(range(tokens)), ((0, Grid((0,), 1, tokens)),))
    return MultimodalEmbeddings(Prompt((), media=(item,)), [tower.new_features(tokens).zero_()], adds=tower.adds)


def _chunk(runner: Runner, length: int) -> Chunk:
    params = SamplingParams(
        temperature=1, top_k=2, top_p=0.5, seed=0, repetition_penalty=2, logit_bias={0: 1}, logprobs=USUAL_LOGPROBS
    )
    sequence = Sequence("", 0, params, array("i", [0] * length), length, length + 1, computed=length, in_flight=1)
    sequence.tables = [[0] * -(-length // BLOCK_SIZE)] * len(runner.cache_spec.tables)
    sequence.state = StateSlots(own=0, source=NO_SLOT) if runner.cache_spec.states else None
    return Chunk(sequence, 0, length, samples=True)
