"""Makes one choice's deltas: its tokens as text, thinking and calls, with their logprobs and those of its prompt."""

from engine.grammar.vocabulary import Vocabulary
from engine.outputs.detokenizer import Detokenizer, TokenOutput
from engine.outputs.thinking_budget import ThinkingBudget
from engine.scheduling.sequence import Scores, Sequence
from engine.types.errors import InvalidRequest
from engine.types.messages import Delta, FinishReason, Logprob, TokenLogprobs

NO_FINITE_LOGITS = "No token could be drawn: the model's output isn't finite, or every token is forbidden."


class ChoiceStream:
    """Turns the tokens that are sampled for one sequence into deltas."""

    def __init__(
        self,
        sequence: Sequence,
        detokenizer: Detokenizer,
        vocabulary: Vocabulary,
        prompt_logprobs: list[TokenLogprobs] | None,
        thinking: ThinkingBudget | None,
    ) -> None:
        """Starts a stream. The choices of a request share `prompt_logprobs`, which the first of them fills."""
        self._sequence = sequence
        self._detokenizer = detokenizer
        self._vocabulary = vocabulary
        self._prompt_logprobs = prompt_logprobs
        self._thinking = thinking

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self._prompt_logprobs is not None and len(self._prompt_logprobs) < self._sequence.prompt_length

    def replay(self) -> Delta | None:
        """Takes in the tokens that an earlier attempt delivered.

        Returns the final delta if they were the whole answer, and otherwise None.
        """
        for token in self._sequence.tokens[self._sequence.prompt_length :]:
            if (piece := self._take(token)).finish_reason:
                return self._delta(TokenOutput("", piece.finish_reason, piece.stop_reason))
        return None

    def score_prompt(self, scores: Scores) -> None:
        """Records the logprobs of the prompt's next token."""
        scored = self._prompt_logprobs
        assert scored is not None
        token, count = self._sequence.tokens[len(scored)], self._sequence.params.prompt_logprobs
        scored.append(self._describe(token, scores, count))

    def push(self, token: int, scores: Scores | None) -> Delta:
        """Adds a sampled token, and returns its delta."""
        delta = self._delta(self._take(token), (token,))
        if scores:
            delta.logprobs = (self._describe(token, scores, self._sequence.params.logprobs),)
        return delta

    def cut_short(self, reason: FinishReason, error: InvalidRequest | None = None) -> Delta:
        """Ends the answer without a token, and returns its final delta."""
        return self._delta(self._detokenizer.cut_short(reason), error=error)

    def _take(self, token: int) -> TokenOutput:
        if self._thinking:
            self._thinking.push(token)
        return self._detokenizer.push(token)

    def _delta(self, piece: TokenOutput, tokens: tuple[int, ...] = (), error: InvalidRequest | None = None) -> Delta:
        """Makes a delta. Most have only a token and its text, so the other fields are set where they apply."""
        sequence, offset = self._sequence, self._detokenizer.length - len(tokens)
        delta = Delta(sequence.request_id, sequence.index, offset, tokens, piece.text)
        delta.cached_tokens = sequence.cached_tokens or 0
        if piece.thought or piece.reasoning or piece.calls:
            delta.reasoning, delta.reasoning_tokens, delta.calls = piece.reasoning, int(piece.thought), piece.calls
        if not offset:
            delta.cacheable_tokens = sequence.cacheable_tokens
            delta.prompt_logprobs = () if self.awaits_prompt_logprobs else tuple(self._prompt_logprobs or ())
        if piece.finish_reason:
            delta.finish_reason, delta.stop_reason = piece.finish_reason, piece.stop_reason
            delta.error = error.message if error else NO_FINITE_LOGITS if piece.finish_reason == "error" else None
            delta.error_param = error.param if error else None
        return delta

    def _describe(self, token: int, scores: Scores, count: int | None) -> TokenLogprobs:
        """Returns a token's logprob with those of the `count` likeliest tokens, or of the ids that were named."""
        spell = self._vocabulary.spell
        chosen = Logprob(token, scores.logprob, scores.rank, spell(token))
        if scores.named:
            named = {one: Logprob(one, logprob, rank, spell(one)) for one, logprob, rank in scores.named}
            return TokenLogprobs(chosen, tuple(({token: chosen} | named).values()))
        ranked = enumerate(zip(scores.top_tokens[: count or 0], scores.top_logprobs, strict=False), start=1)
        top = tuple(Logprob(other, logprob, rank, spell(other)) for rank, (other, logprob) in ranked)
        return TokenLogprobs(chosen, top)
