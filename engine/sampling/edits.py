"""Changes to logits before a token is drawn. They touch only the tokens concerned, and no row affects another."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from engine.grammar.token_filter import Mask, allow_only, allows, forbid
from engine.kernels.interface import Kernels
from engine.kernels.transfer import upload
from engine.sampling.matchers import GrammarMatcher
from engine.scheduling.sequence import NEVER, Sequence
from engine.types.errors import InvalidRequest
from engine.types.params import SamplingParams

Matchers = dict[Sequence, GrammarMatcher]


class Masks:
    """Forbids the tokens that a sequence's grammar, its token filter or its spent thinking budget rule out."""

    def __init__(self, matchers: Matchers, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._matchers = matchers
        self._vocab_size = vocab_size
        self._width = -(-vocab_size // 32)
        self._eos_token_ids = eos_token_ids

    def look_back(self, sequences: list[Sequence]) -> bool:
        """Tells whether the mask of any token that is being drawn depends on the token before it."""
        return any(self._looks_back(sequences[row]) for row in self._masked_rows(sequences))

    def apply(self, logits: Tensor, sequences: list[Sequence], kernels: Kernels) -> None:
        """Masks each row in place. If they `look_back`, the sequences must have every token that was sampled."""
        if masked := self._masked_rows(sequences):
            masks = np.full((len(sequences), self._width), -1, np.int32)
            for row in masked:
                self._write(masks[row], sequences[row])
            kernels.mask(logits, upload(masks, torch.int32, logits.device))

    def dead_end(self, sequence: Sequence) -> InvalidRequest | None:
        """Returns the error for a sequence whose token filter leaves it no next token, or None if it leaves some."""
        if not sequence.token_filter:
            return None
        params, position = sequence.params, len(sequence.tokens) - sequence.prompt_length
        self._write(mask := np.full(self._width, -1, np.int32), sequence)
        causes = [name for name in ("allowed_token_ids", "bad_words") if getattr(params, name)]
        causes += ["the grammar of its structured output or tools"] if sequence in self._matchers else []
        if mask.any() and position < params.min_tokens:
            forbid(mask, _endings(params, self._eos_token_ids))
            causes.append("min_tokens")
        if mask.any():
            return None
        message = f"No token is left for position {position} of the answer, given {' and '.join(causes)}. Allow more."
        return InvalidRequest(message, causes[0])

    def _masked_rows(self, sequences: list[Sequence]) -> list[int]:
        return [
            row
            for row, one in enumerate(sequences)
            if one.token_filter or one in self._matchers or (one.forced_from != NEVER and one.length > one.forced_from)
        ]

    def _looks_back(self, sequence: Sequence) -> bool:
        if sequence in self._matchers or sequence.length > sequence.forced_from:
            return True
        return sequence.token_filter is not None and sequence.token_filter.looks_back

    def _write(self, mask: Mask, sequence: Sequence) -> None:
        if matcher := self._matchers.get(sequence):
            matcher.write_mask(mask)
        forced = sequence.forced_token
        if forced is not None and forced < self._vocab_size and allows(mask, forced):
            allow_only(mask, [forced])  # a grammar may first want the rest of a character
        elif sequence.token_filter:
            endings = [token for token in self._eos_token_ids if matcher and allows(mask, token)]
            sequence.token_filter.narrow(mask, sequence.tokens, sequence.prompt_length)
            if not mask.any():  # an answer that satisfies its grammar can always end
                allow_only(mask, endings)


def apply_biases(logits: Tensor, sequences: list[Sequence], matchers: Matchers, eos_token_ids: Collection[int]) -> None:
    """Adds logit_bias, and forbids the tokens that would end an answer short of min_tokens."""
    places: list[int] = []
    amounts: list[float] = []
    for row, sequence in enumerate(sequences):
        params = sequence.params
        if not params.logit_bias and not params.min_tokens:
            continue
        biases = params.logit_bias or {}
        # The count includes the token being drawn. A grammar that has nothing more to allow ends the answer anyway.
        if sequence.generated <= params.min_tokens and not (sequence in matchers and matchers[sequence].is_complete):
            endings = (token for token in _endings(params, eos_token_ids) if token != sequence.forced_token)
            biases = {**biases, **dict.fromkeys(endings, -np.inf)}
        if biases:
            places += [row * logits.shape[1] + token for token in biases]
            amounts += biases.values()
    if places:
        device = logits.device
        logits.view(-1).index_add_(0, upload(places, torch.int64, device), upload(amounts, torch.float32, device))


def _endings(params: SamplingParams, eos_token_ids: Collection[int]) -> list[int]:
    return [*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)]
