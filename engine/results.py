"""What the offline interface returns, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.messages import Delta, FinishReason, Logprob


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: the chosen one first, then the likeliest
    finish_reason: FinishReason | None
    stop_reason: int | str | None

    @classmethod
    def join(cls, deltas: Sequence[Delta]) -> "CompletionOutput":
        scored = [entry for delta in deltas for entry in delta.logprobs]
        return cls(
            index=deltas[-1].index,
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            cumulative_logprob=sum(entry.chosen.logprob for entry in scored) if scored else None,
            logprobs=[{one.token_id: one for one in (entry.chosen, *entry.top)} for entry in scored] or None,
            finish_reason=deltas[-1].finish_reason,
            stop_reason=deltas[-1].stop_reason,
        )


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
