"""Changes to logits before a token is drawn. They touch only the tokens concerned, and no row affects another."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from engine.grammar.token_filter import Mask, allow_only, allows, forbid
from engine.kernels.interface import Kernels
from engine.kernels.transfer import upload
from engine.sampling.matchers import GrammarMatcher
from engine.scheduling.sequence import Sequence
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

    def looks_back(self, sequence: Sequence) -> bool:
        """Tells whether the mask of the token being drawn depends on the token before it."""
        if sequence in self._matchers or sequence.length > sequence.forced_from:
            return True
        return sequence.token_filter is not None and sequence.token_filter.looks_back

    def apply(self, logits: Tensor, sequences: list[Sequence], kernels: Kernels) -> None:
        """Masks each row in place. A sequence that `looks_back` must have every token that was sampled for it."""
        if masked := [row for row, one in enumerate(sequences) if one.token_filter or self.looks_back(one)]:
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
