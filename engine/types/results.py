"""What the offline interface returns, under vLLM's names."""

from bisect import insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from engine.types.lora import LoRARequest
from engine.types.messages import CallPiece, Delta, FinishReason, Logprob, TokenLogprobs


def join_calls(pieces: Iterable[CallPiece]) -> list[CallPiece]:
    """Joins streamed pieces into whole tool calls."""
    calls = [list(same) for _, same in groupby(pieces, lambda piece: piece.index)]
    return [CallPiece(call[0].index, call[0].name, "".join(piece.arguments for piece in call)) for call in calls]


def by_token(entry: TokenLogprobs) -> dict[int, Logprob]:
    """Returns one position's logprobs by token id, with the chosen token first."""
    return {one.token_id: one for one in (entry.chosen, *entry.top)}


@dataclass
class CompletionOutput:
    """One finished choice of a request."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: the chosen one first, then the likeliest
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    reasoning: str = ""  # these two are taken out of the text by `LLM.chat(parse_reply=True)`
    tool_calls: list[CallPiece] = field(default_factory=list)

    @classmethod
    def join(cls, deltas: Sequence[Delta]) -> "CompletionOutput":
        """Builds a choice's output from all of its deltas."""
        scored = [entry for delta in deltas for entry in delta.logprobs]
        return cls(
            index=deltas[-1].index,
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            cumulative_logprob=sum(entry.chosen.logprob for entry in scored) if scored else None,
            logprobs=[by_token(entry) for entry in scored] or None,
            finish_reason=deltas[-1].finish_reason,
            stop_reason=deltas[-1].stop_reason,
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=join_calls(piece for delta in deltas for piece in delta.calls),
        )


@dataclass
class RequestOutput:
    """A finished request: its prompt, and an output for each choice."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # None for the first token
    finished: bool = True
    lora_request: LoRARequest | None = None

    def add(self, deltas: Sequence[Delta]) -> None:
        """Adds one choice, given all of its deltas."""
        insort(self.outputs, CompletionOutput.join(deltas), key=lambda output: output.index)
        if deltas[0].index == 0:
            self.num_cached_tokens = deltas[-1].cached_tokens
            if scored := deltas[0].prompt_logprobs:
                self.prompt_logprobs = [None, *map(by_token, scored[1:])]
