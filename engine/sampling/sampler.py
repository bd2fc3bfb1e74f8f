"""Edits a step's logits, draws a token for each sequence, and scores those that want logprobs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.interface import Kernels
from engine.kernels.transfer import Download, upload
from engine.sampling.draws import Draws
from engine.sampling.edits import Masks, Matchers, apply_biases
from engine.sampling.penalties import Penalties
from engine.sampling.scores import read_scores, score, score_named
from engine.scheduling.sequence import Scores, Sequence
from engine.types.params import USUAL_LOGPROBS

Sample = tuple[Sequence, int, Scores | None]  # a sequence's new token, with its scores if logprobs were asked for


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

    def read(self) -> Iterator[Sample]:
        """Waits for the device, and returns a sample for each row."""
        tokens, *columns = self.download.wait()
        scores = dict(zip(self.scored_rows, read_scores(columns), strict=True))
        for row, own in self.long_scores.items():
            (scores[row],) = read_scores(own.wait())
        for row, named in self.named_scores.items():
            scores[row] = scores[row]._replace(named=tuple(zip(*named.wait(), strict=True)))
        return zip(self.sequences, tokens, map(scores.get, range(len(tokens))), strict=True)


class Sampler:
    """Samples each step, and keeps what that needs between steps: the last tokens, their counts and the matchers."""

    def __init__(self, kernels: Kernels, most_rows: int, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self.tokens = torch.zeros(most_rows, dtype=torch.int32, device=kernels.device)  # the last step's
        self.rows: dict[Sequence, int] = {}  # each sequence's place among them
        self.matchers: Matchers = {}  # of the sequences that are held to a grammar, until they end
        self.masks = Masks(self.matchers, vocab_size, eos_token_ids)
        self._kernels = kernels
        self._eos_token_ids = eos_token_ids
        self._draws = Draws(vocab_size)
        self._penalties = Penalties(kernels, most_rows, vocab_size)

    def launch(self, logits: Tensor, sequences: list[Sequence]) -> Samples:
        """Starts to sample a token for each sequence. `logits` is float32, has a row for each, and is overwritten."""
        device, tokens = self._kernels.device, self.tokens[: len(sequences)]
        scored = [
            row for row, one in enumerate(sequences) if one.params.logprobs is not None or one.params.logprob_token_ids
        ]
        if scored:  # before any edit: logprobs are the model's own
            scored_rows = upload(scored, torch.int64, device)
            logprobs = logits.index_select(0, scored_rows)
            self._kernels.log_softmax(logprobs, logprobs)
        if sequences:
            self.masks.apply(logits, sequences, self._kernels)
            apply_biases(logits, sequences, self.matchers, self._eos_token_ids)
            self._penalties.apply(logits, sequences, self.tokens, self.rows)
            self._kernels.sample(logits, upload(self._draws.of(sequences), torch.float32, device), tokens)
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

    def free(self, sequence: Sequence) -> None:
        """Drops what is kept for a sequence that has ended."""
        self.matchers.pop(sequence, None)
        self._draws.free(sequence)
        self._penalties.free(sequence)
