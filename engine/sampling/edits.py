"""Changes to logits before a token is drawn. They touch only the tokens concerned, and no row affects another."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import Kernels
from engine.kernels.transfer import upload
from engine.sampling.matchers import GrammarMatcher
from engine.scheduling.sequence import Sequence

Matchers = dict[Sequence, GrammarMatcher]


def apply_grammars(logits: Tensor, sequences: list[Sequence], matchers: Matchers, kernels: Kernels) -> None:
    """Forbids the tokens that grammars don't allow. The matchers must have been given every token sampled so far."""
    allowed = np.full((len(sequences), -(-logits.shape[1] // 32)), -1, np.int32)
    for sequence, words in zip(sequences, allowed, strict=True):
        if matcher := matchers.get(sequence):
            matcher.write_mask(words)
    kernels.mask(logits, upload(allowed, torch.int32, logits.device))


def apply_biases(logits: Tensor, sequences: list[Sequence], matchers: Matchers, eos_token_ids: Collection[int]) -> None:
    """Adds logit_bias, and forbids the tokens that would end an answer short of min_tokens."""
    places: list[int] = []
    amounts: list[float] = []
    for row, sequence in enumerate(sequences):
        params = sequence.params
        biases = params.logit_bias or {}
        # The count includes the token being drawn. A grammar that has nothing more to allow ends the answer anyway.
        if sequence.generated <= params.min_tokens and not (sequence in matchers and matchers[sequence].is_complete):
            endings = [*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)]
            biases = {**biases, **dict.fromkeys(endings, -np.inf)}
        if biases:
            places += [row * logits.shape[1] + token for token in biases]
            amounts += biases.values()
    if places:
        device = logits.device
        logits.view(-1).index_add_(0, upload(places, torch.int64, device), upload(amounts, torch.float32, device))


class Penalties:
    """The repetition, frequency and presence penalties.

    Tokens are counted anew in each step, so there is no state to rebuild after preemption or on resuming.
    """

    def __init__(self, most_rows: int, vocab_size: int, device: torch.device) -> None:
        self._counts = torch.empty(most_rows * vocab_size, device=device)

    def apply(
        self, logits: Tensor, sequences: list[Sequence], sampled: Tensor, sampled_rows: Mapping[Sequence, int]
    ) -> None:
        """Penalises each row's logits in place.

        `sampled` holds the last step's tokens, which the host may not have read yet.
        """
        rows = [row for row, sequence in enumerate(sequences) if _settings(sequence) != (1, 0, 0)]
        if not rows:
            return
        device, width = logits.device, logits.shape[1]
        known, in_answer = [], []
        for row in rows:
            tokens = np.array(sequences[row].tokens, np.int64)
            (scored,) = np.nonzero(tokens < width)  # a placeholder may have an embedding and no logit
            known.append(tokens[scored] + row * width)
            in_answer.append(scored >= sequences[row].prompt_length)
        places = upload(np.concatenate(known), torch.int64, device)
        weights = upload(np.concatenate(in_answer), torch.float32, device)
        if unread := [(row * width, sampled_rows[sequences[row]]) for row in rows if sequences[row].in_flight > 1]:
            starts, sources = upload(unread, torch.int64, device).unbind(1)
            places = torch.cat([places, starts + sampled[sources].clamp(min=0)])
            weights = torch.cat([weights, weights.new_ones(len(unread))])

        # A token that occurs several times is given the same new logit each time.
        counts = self._counts.index_fill_(0, places, 0).index_add_(0, places, weights)[places]
        settings = upload([_settings(sequence) for sequence in sequences], torch.float32, device)
        repetition, frequency, presence = settings[places // width].unbind(1)
        values = logits.view(-1)[places]
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits.view(-1).index_copy_(0, places, values - frequency * counts - presence * counts.clamp(max=1))


def _settings(sequence: Sequence) -> tuple[float, float, float]:
    params = sequence.params
    return params.repetition_penalty or 1, params.frequency_penalty, params.presence_penalty
