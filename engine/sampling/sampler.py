"""Draws a token for each sequence. The noise comes from (seed, choice, position), never from a shared generator."""

import hashlib
import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.interface import Draw, Kernels
from engine.kernels.transfer import Download, upload
from engine.sampling.edits import Masks, Matchers, Penalties, apply_biases
from engine.sampling.scores import read_scores, score, score_named
from engine.scheduling.sequence import Scores, Sequence
from engine.types.params import USUAL_LOGPROBS

COLDEST = 1e-5  # a lower temperature is greedy


class Sample(NamedTuple):
    """One sequence's new token, with its scores if logprobs were asked for."""

    sequence: Sequence
    token: int
    scores: Scores | None


@dataclass(frozen=True)
class Samples:
    """A step's results, which may still be on their way from the device."""

    sequences: list[Sequence]
    scored_rows: list[int]
    download: Download
    named_scores: dict[int, Download]  # by row, of its `logprob_token_ids`
    long_scores: dict[int, Download]  # by row, where more top logprobs than usual are wanted
    prompt_scores: tuple[tuple[Sequence, Download], ...] = ()

    def read_prompts(self) -> list[tuple[Sequence, Scores]]:
        """Waits for the scores of prompts' tokens, and returns them in order, each with its sequence."""
        return [(sequence, one) for sequence, columns in self.prompt_scores for one in read_scores(columns.wait())]

    def read(self) -> list[Sample]:
        """Waits for the device, and returns a sample for each row."""
        tokens, *columns = self.download.wait()
        scores = dict(zip(self.scored_rows, read_scores(columns), strict=True))
        for row, own in self.long_scores.items():
            (scores[row],) = read_scores(own.wait())
        for row, named in self.named_scores.items():
            scores[row] = scores[row]._replace(named=tuple(zip(*named.wait(), strict=True)))
        return [Sample(sequence, tokens[row], scores.get(row)) for row, sequence in enumerate(self.sequences)]


class Sampler:
    """Samples each step, and keeps what that needs between steps: the last tokens and the grammar matchers."""

    def __init__(self, kernels: Kernels, most_rows: int, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self.tokens = torch.zeros(most_rows, dtype=torch.int32, device=kernels.device)  # the last step's
        self.rows: dict[Sequence, int] = {}  # each sequence's place among them
        self.matchers: Matchers = {}  # of the sequences that are held to a grammar, until they end
        self.masks = Masks(self.matchers, vocab_size, eos_token_ids)
        self._kernels = kernels
        self._eos_token_ids = eos_token_ids
        self._penalties = Penalties(most_rows, vocab_size, kernels.device)

    def launch(self, logits: Tensor, sequences: list[Sequence]) -> Samples:
        """Starts to sample a token for each sequence. `logits` is float32, has a row for each, and is overwritten."""
        device, tokens = self._kernels.device, self.tokens[: len(sequences)]
        scored = [row for row, sequence in enumerate(sequences) if sequence.params.top_logprobs is not None]
        if scored:  # before any edit: logprobs are the model's own
            scored_rows = upload(scored, torch.int64, device)
            logprobs = logits.index_select(0, scored_rows)
            self._kernels.log_softmax(logprobs, logprobs)
        if sequences:
            self.masks.apply(logits, sequences, self._kernels)
            apply_biases(logits, sequences, self.matchers, self._eos_token_ids)
            self._penalties.apply(logits, sequences, self.tokens, self.rows)
            draws = [_draw(sequence, logits.shape[1]) for sequence in sequences]
            self._kernels.sample(logits, upload(draws, torch.float32, device), tokens)
        self.rows = {sequence: row for row, sequence in enumerate(sequences)}
        scores = score(logprobs, tokens[scored_rows]) if scored else []
        named = {
            row: Download(score_named(logprobs[place], upload(ids, torch.int64, device)))
            for place, row in enumerate(scored)
            if (ids := sequences[row].params.logprob_token_ids)
        }
        long = {
            row: Download(score(logprobs[place : place + 1], tokens[row : row + 1], count))
            for place, row in enumerate(scored)
            if (count := sequences[row].params.logprobs or 0) > USUAL_LOGPROBS
        }
        return Samples(sequences, scored, Download([tokens, *scores]), named, long)


def _draw(sequence: Sequence, vocab_size: int) -> Draw:
    """Returns a sequence's sampling settings for the kernel, with the noise for its next token."""
    params = sequence.params
    assert params.temperature is not None and params.top_p is not None and params.top_k is not None
    if params.temperature < COLDEST:
        return Draw(0, 0, 0, 1, 0)
    digest = hashlib.blake2b(struct.pack("<3q", params.seed, sequence.index, sequence.length), digest_size=3).digest()
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    return Draw(params.temperature, params.min_p or 0, top_k, params.top_p, int.from_bytes(digest) / 2**24)
