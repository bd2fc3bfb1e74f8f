"""Takes draft tokens from a small model that has the target's vocabulary.

The draft model has its own KV cache and prefix cache, and computes nothing for a sequence until that may speculate.
Its tokens are drawn with the sequence's own settings and noise, so they agree with the target's more often.
"""

import math
import time
from array import array
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor

from engine.kernels.interface import NO_TOKEN
from engine.kernels.transfer import Download
from engine.runner.runner import Runner
from engine.scheduling.sequence import Chunk, Sequence
from engine.speculation.policy import Acceptance, StepPlan, StepTimes
from engine.speculation.speculator import Drafts

DECODE_ROWS = 2  # that a sequence has in a draft step, after a step in which all its draft tokens were accepted


class DraftSequence:
    """A sequence as the draft model sees it: without its media, and followed by the draft tokens of its last step."""

    def __init__(self, target: Sequence, vocab_size: int) -> None:
        self.target = target
        self.acceptance = Acceptance()
        self.probabilities: list[float] = []  # that the draft model gave its draft tokens
        self.chance = 1.0  # that all of them are accepted
        self._vocab_size = vocab_size
        self._params = copy(target.params)
        self._params.logprobs = self._params.logprob_token_ids = None
        text = target.tokens[: target.prompt_length]
        for item in reversed(target.media):
            del text[item.offset : item.offset + item.length]
        self._known = len(text)  # of its own tokens, those that the target has too
        self._left_out = target.prompt_length - len(text)
        self.own = Sequence("", 0, self._params, self._readable(text), len(text), 0, cache_salt=target.cache_salt)

    @property
    def drafts(self) -> "array[int]":
        return self.own.tokens[self._known :]

    @property
    def backlog(self) -> int:
        """The number of its tokens that the draft model has yet to compute."""
        return len(self.own.tokens) - self.own.computed

    def follow(self) -> None:
        """Replaces its draft tokens with the target's new tokens, and keeps what was computed of those that agree."""
        own, new = self.own, self._readable(self.target.tokens[self._known + self._left_out :])
        agreed = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(self.drafts, new, strict=False)))
        own.tokens[self._known :] = new
        own.computed = min(own.computed, self._known + agreed, len(own.tokens) - 1)
        self._known, self.probabilities, self.chance = len(own.tokens), [], 1.0
        self.acceptance.fade()

    def append(self, token: int, probability: float) -> None:
        self.own.tokens.append(token)
        self.probabilities.append(probability)
        self.chance *= self.acceptance.chance(probability)

    def for_sampling(self) -> Sequence:
        """Returns what the target would be with the draft tokens so far, but wanting no logprobs."""
        return replace(self.target, tokens=self.target.tokens + self.drafts, params=self._params, origin=self.target)

    def _readable(self, tokens: "array[int]") -> "array[int]":
        """Returns the tokens, with 0 for any that only the target has an embedding for."""
        size = self._vocab_size
        return tokens if max(tokens, default=0) < size else array("i", (one if one < size else 0 for one in tokens))


class DraftModelProposer:
    """A `Proposer` that runs a draft model, a token at a time."""

    def __init__(self, draft: Runner, target: Runner, eos_token_ids: Collection[int], *, caching: bool) -> None:
        self._runner = draft
        self._sampler = target.sampler
        self._eos_token_ids = eos_token_ids
        self._cache = draft.new_cache_manager(caching=caching)
        self._sequences: dict[Sequence, DraftSequence] = {}  # by their targets, while those are running
        self._target_times, self._draft_times = StepTimes(), StepTimes()
        self._target_logits = target.logits

    def propose(self, wanted: Mapping[Sequence, int], rows: int, spare: int) -> Drafts:
        for stopped in [sequence for sequence in self._sequences if not sequence.is_running]:
            self._cache.release(own := self._sequences.pop(stopped).own)
            self._runner.free(own)
        self._target_times.age()
        self._draft_times.age()
        # A first token isn't kept waiting for the draft model to read the prompt.
        answering = [one for one in wanted if len(one.tokens) > one.prompt_length]
        if not answering or len(answering) * DECODE_ROWS > self._runner.limits.max_sequences:
            return {}
        if not self._target_times.least(rows):  # so a few plain steps are timed first
            return {}
        plan = StepPlan(rows, self._target_times.table(rows + spare), self._draft_times.table(spare))
        followers = [self._follower(sequence) for sequence in answering]
        room = {one: min(wanted[one.target], self._runner.limits.context - len(one.own.tokens)) for one in followers}
        drafting = self._catch_up(_choose([one for one in followers if room[one] > 0], plan), room)
        while drafting:
            extended = self._draft_one_token(drafting)
            plan.add([one.chance for one in extended])
            drafting = _choose([one for one in extended if len(one.probabilities) < room[one]], plan)
        return {one.target: one.drafts for one in followers if one.probabilities}

    def learn(self, sequence: Sequence, drafted: int, right: int) -> None:
        one = self._sequences[sequence]
        one.acceptance.learn(one.probabilities, right)

    def note_step(self, rows: int, seconds: float) -> None:
        if self._target_times.is_outdated_by(rows, seconds):
            self._target_times, self._draft_times = StepTimes(), StepTimes()
        self._target_times.note(rows, seconds)

    def _follower(self, sequence: Sequence) -> DraftSequence:
        """Returns a sequence's `DraftSequence`, with all its tokens so far."""
        if (one := self._sequences.get(sequence)) is None:
            one = self._sequences[sequence] = DraftSequence(sequence, self._runner.logits.shape[1])
        one.follow()
        return one

    def _catch_up(self, chosen: list[DraftSequence], room: Mapping[DraftSequence, int]) -> list[DraftSequence]:
        """Computes one step's worth of what the sequences lack, and returns those that are then ready to draft.

        A sequence that would end before it gained anything is left behind.
        """
        whole = budget = self._runner.limits.token_budget
        chunks, ready = [], []
        for one in chosen:
            own, steps_left = one.own, one.target.max_length - one.target.length
            if self._cache.is_outgrown(own):
                self._cache.release(own)
            if not own.is_running and not (budget and self._cache.start(own)):
                continue
            if one.backlog > steps_left * whole // 2 or not self._make_room(own, room[one]):
                continue
            if one.backlog > DECODE_ROWS and (rows := min(one.backlog - 1, budget)):
                chunks.append(Chunk(own, own.computed, own.computed + rows, samples=False))
                own.computed += rows
                budget -= rows
            self._cache.publish(own)  # now, while it has no draft tokens
            ready += [one] if one.backlog <= DECODE_ROWS else []
        if chunks:
            self._runner.run(chunks)
        return [one for one in ready if self._make_room(one.own, room[one])]  # its windows have moved on

    def _make_room(self, own: Sequence, drafts: int) -> bool:
        """Gives a sequence blocks for so many draft tokens. It has none now, so it won't go back before its windows."""
        self._cache.settle([own])
        return self._cache.extend(own, len(own.tokens) + drafts - 1)

    def _draft_one_token(self, drafting: list[DraftSequence]) -> list[DraftSequence]:
        """Runs a step of the draft model, and returns the sequences that got a token from it.

        A token that would end the answer is dropped, since nothing is drawn after one.
        """
        began, chunks = time.perf_counter(), []
        for one in drafting:  # each row is a chunk, as in a captured decode step
            end = len(one.own.tokens)
            chunks += [Chunk(one.own, row, row + 1, samples=row + 1 == end) for row in range(one.own.computed, end)]
            one.own.computed = end
        self._runner.run(chunks)
        tokens, logprobs = self._draw([one.for_sampling() for one in drafting])
        extended = []
        for one, token, logprob in zip(drafting, tokens, logprobs, strict=True):
            if token != NO_TOKEN and not self._ends(one.target, token):
                one.append(token, math.exp(logprob))
                extended.append(one)
        self._draft_times.note(len(drafting), time.perf_counter() - began)
        return extended

    def _draw(self, sequences: list[Sequence]) -> list[list]:
        """Samples from the draft model's last step. Returns the tokens, and their logprobs after every edit."""
        logits = self._in_target_width(self._runner.logits[: len(sequences)]).float()
        self._sampler.launch(logits, sequences)
        tokens = self._sampler.tokens[: len(sequences)]
        self._runner.kernels.log_softmax(logits, logits)
        return Download([tokens, logits.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]]).wait()

    def _in_target_width(self, logits: Tensor) -> Tensor:
        """Returns the logits with as many columns as the target's. Models may pad one vocabulary differently."""
        out = self._target_logits[: len(logits)]  # which is free between steps
        if logits.shape == out.shape:
            return logits
        shared = min(logits.shape[1], out.shape[1])
        out[:, :shared], out[:, shared:] = logits[:, :shared], -torch.inf
        return out

    def _ends(self, sequence: Sequence, token: int) -> bool:
        params = sequence.params
        return token in (params.stop_token_ids or ()) or (not params.ignore_eos and token in self._eos_token_ids)


def _choose(candidates: list[DraftSequence], plan: StepPlan) -> list[DraftSequence]:
    """Returns those of the candidates for which another draft token is worth its cost."""
    chances = {one: one.chance * one.acceptance.rate for one in candidates}
    ranked = sorted(candidates, key=chances.__getitem__, reverse=True)
    return ranked[: plan.worth_drafting([chances[one] for one in ranked])]
