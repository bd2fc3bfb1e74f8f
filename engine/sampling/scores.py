"""The model's own log-probabilities of tokens: those that it sampled, and those of a prompt."""

from collections.abc import Iterator
from itertools import starmap

import torch
from torch import Tensor

from engine.scheduling.sequence import Scores
from engine.types.params import USUAL_LOGPROBS

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def score(logprobs: Tensor, tokens: Tensor, count: int = 0) -> list[Tensor]:
    """Returns the fields of `Scores` for these tokens, as a tensor each.

    The top is never shorter than usual, or its order among ties would depend on the batch. So a `count` that is
    larger must be that of one request, whose rows these all are.
    """
    width, tokens = logprobs.shape[1], tokens.long()[:, None]
    # A placeholder may have an embedding and no logit.
    chosen = logprobs.gather(1, tokens.clamp(0, width - 1)).masked_fill_(tokens >= width, LOWEST_LOGPROB)
    top = logprobs.topk(min(max(count, USUAL_LOGPROBS), width))
    ranks = (logprobs > chosen).sum(1) + 1
    return [_finite(chosen[:, 0]), ranks, top.indices, _finite(top.values)]


def score_named(logprobs: Tensor, tokens: Tensor) -> list[Tensor]:
    """Returns some tokens with their logprobs and their ranks in one row, which is read once however many they are."""
    named = logprobs[tokens]
    ordered = named.sort().values
    beaten = torch.searchsorted(ordered, logprobs)  # for each token of the row, how many of the named it beats
    counts = beaten.new_zeros(len(tokens) + 1).scatter_add_(0, beaten, beaten.new_ones(1).expand_as(beaten))
    ranks = len(logprobs) - counts.cumsum(0)[torch.searchsorted(ordered, named)] + 1
    return [tokens, _finite(named), ranks]


def read_scores(columns: list[list]) -> Iterator[Scores]:
    """Turns the downloaded result of `score` into a `Scores` for each token."""
    return starmap(Scores, zip(*columns, strict=True))


def _finite(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
