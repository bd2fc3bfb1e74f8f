"""The model's own log-probabilities of tokens: those that it sampled, and those of a prompt."""

from collections.abc import Iterator

from torch import Tensor

from engine.scheduling.sequence import Scores
from engine.types.params import MAX_LOGPROBS

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def score(logprobs: Tensor, tokens: Tensor) -> list[Tensor]:
    """Returns the fields of `Scores` for these tokens, as a tensor each.

    The top is always as long, or its order among ties would depend on the batch.
    """
    width, tokens = logprobs.shape[1], tokens.long()[:, None]
    # A placeholder may have an embedding and no logit.
    chosen = logprobs.gather(1, tokens.clamp(0, width - 1)).masked_fill_(tokens >= width, LOWEST_LOGPROB)
    top = logprobs.topk(min(MAX_LOGPROBS, width))
    ranks = (logprobs > chosen).sum(1) + 1
    finite = [values.nan_to_num(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB) for values in (chosen[:, 0], top.values)]
    return [finite[0], ranks, top.indices, finite[1]]


def read_scores(columns: list[list]) -> Iterator[Scores]:
    """Turns the downloaded result of `score` into a `Scores` for each token."""
    return map(Scores._make, zip(*columns, strict=True))
