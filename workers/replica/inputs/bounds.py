"""Bounds a request's answers, by the size of its reply and by the tokens that its key has left.

A `max_tokens` that the caller chose is honoured or refused. One that was left to us is shortened to fit.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from engine.types import ALL_LOGPROBS, InvalidRequest
from inference_site.common.errors import NO_QUOTA, ApiError, Failure
from inference_site.jobs.spec import RequestSpec
from inference_site.jobs.values import Input

MAX_TOKENS = 2**24  # of all of a request's answers
MAX_LOGPROBS = 2**20  # of those tokens, and of their likeliest alternatives
MAX_ECHOED = 2**20  # tokens and their logprobs, over all of a request's choices


def most_tokens(inputs: Sequence[Input]) -> int:
    """Returns what a request would be charged if every answer ran to its `max_tokens`."""
    return _prompt_tokens(inputs) + _answer_tokens(inputs)


def within_reply_limit(inputs: list[Input], spec: RequestSpec) -> list[Input]:
    """Returns the inputs with answers that fit in one reply, or raises `InvalidRequest`."""
    _check_echoed(spec, _prompt_tokens(inputs), inputs[0].params.prompt_logprobs or 0)
    top = inputs[0].params.top_logprobs
    most = MAX_TOKENS if top is None else MAX_LOGPROBS // (1 + top)
    if fitted := _within(most, inputs, spec):
        return fitted
    scope, fewer = ("", "choices") if top is None else (f" with {top} top logprobs", "choices or logprobs")
    message = (
        f"This request's answers could have {_answer_tokens(inputs)} tokens, and one reply{scope} has at most {most}. "
        f"Lower max_tokens to {most // spec.choices}, or ask for fewer {fewer}."
    )
    raise InvalidRequest(message, "max_tokens")


def within_budget(inputs: list[Input], spec: RequestSpec, left: int) -> list[Input]:
    """Returns the inputs with answers that `left` tokens pay for, or raises `ApiError`."""
    room = left - _prompt_tokens(inputs)
    if fitted := _within(room, inputs, spec):
        return fitted
    longest = room // spec.choices
    advice = f"Lower max_tokens to {longest}, or ask" if longest >= max(spec.params.min_tokens, 1) else "Ask"
    message = (
        f"This key has {max(left, 0)} tokens left for the month. This request has {_prompt_tokens(inputs)} of prompt, "
        f"and could have {_answer_tokens(inputs)} of answers. {advice} an operator for more."
    )
    raise ApiError(Failure(429, NO_QUOTA, message))


def _within(tokens: int, inputs: list[Input], spec: RequestSpec) -> list[Input] | None:
    """Returns the inputs with answers of at most so many tokens together, or None if the caller asked for more."""
    if _answer_tokens(inputs) <= tokens:
        return inputs
    if spec.params.max_tokens is not None or (each := tokens // spec.choices) < max(spec.params.min_tokens, 1):
        return None
    params = (item.params.for_prompt(item.params.seed, min(item.params.max_tokens or 0, each)) for item in inputs)
    return [replace(item, params=own) for item, own in zip(inputs, params, strict=True)]


def _check_echoed(spec: RequestSpec, prompt_tokens: int, scored: int) -> None:
    """Refuses to give back too much of the prompts. The engine lists `scored` tokens beside each of theirs."""
    if spec.return_token_ids and not spec.conversation and (size := prompt_tokens * spec.params.n) > MAX_TOKENS:
        message = f"return_token_ids would give back {size} ids of prompts, and the limit is {MAX_TOKENS}."
        raise InvalidRequest(f"{message} Send fewer prompts, or ask for fewer choices.", "return_token_ids")
    if not spec.echo and spec.prompt_logprobs is None:
        return
    asked = (top for top in (spec.echo_logprobs, spec.prompt_logprobs) if top is not None)
    counts = [1 + (scored if top == ALL_LOGPROBS else top) for top in asked]
    if (size := prompt_tokens * spec.params.n * max(sum(counts), 1)) > MAX_ECHOED:
        field = "echo" if spec.prompt_logprobs is None else "prompt_logprobs"
        message = (
            f"{field} would give back {size} tokens and logprobs, and the limit is {MAX_ECHOED}. "
            "Send fewer prompts, or ask for fewer choices or logprobs."
        )
        raise InvalidRequest(message, field)


def _prompt_tokens(inputs: Sequence[Input]) -> int:
    return sum(len(item.prompt.token_ids) for item in inputs)


def _answer_tokens(inputs: Sequence[Input]) -> int:
    return sum(item.params.n * (item.params.max_tokens or 0) for item in inputs)
