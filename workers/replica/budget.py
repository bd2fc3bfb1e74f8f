"""Keeps a key within its budget: before a request starts, the most that it could cost is set aside for it."""

from collections.abc import Callable
from threading import Lock

from inference_site.common.errors import NO_QUOTA, ApiError, Failure
from inference_site.jobs.limits import reserve_tokens, tokens_left
from inference_site.jobs.values import Input
from workers.replica.attempt import Attempt
from workers.replica.database import Database
from workers.replica.inputs.bounds import most_tokens, within_budget

POLL_SECONDS = 0.1


def await_budget(attempt: Attempt, inputs: list[Input], database: Database, turn: Lock) -> list[Input]:
    """Returns the inputs as the key can afford them, once its running requests leave it enough. Raises `ApiError`."""
    spec = attempt.row.spec
    left = _reserve(attempt, lambda left: most_tokens(within_budget(inputs, spec, left)), database, turn)
    return inputs if left is None else within_budget(inputs, spec, left)


def await_tokens(attempt: Attempt, tokens: int, database: Database, turn: Lock) -> None:
    """Waits as `await_budget` does, for a request whose cost is known."""

    def cost(left: int) -> int:
        if tokens > left:
            message = f"This key has {max(left, 0)} tokens left for the month, and this request has {tokens}."
            raise ApiError(Failure(429, NO_QUOTA, f"{message} Send fewer inputs, or ask an operator for more."))
        return tokens

    _reserve(attempt, cost, database, turn)


def _reserve(attempt: Attempt, cost: Callable[[int], int], database: Database, turn: Lock) -> int | None:
    """Sets aside the `cost` of a request, given what its key has left. Returns the latter, or None with no budget.

    `turn` is the key's lock, so that only one of its requests keeps asking.
    """
    row = attempt.row
    if not attempt.may_have_budget or database.run(tokens_left, row.key_id) is None:
        return None
    if row.reserved_tokens is not None:  # an earlier attempt's. Two that kept theirs could wait for each other
        database.run_unsynced(row.reserve, None)
    while not turn.acquire(timeout=1):
        attempt.raise_if_ended()
    try:
        while (left := database.run(tokens_left, row.key_id)) is not None:
            if database.run_unsynced(reserve_tokens, row, cost(left)):
                return left
            attempt.ended.wait(POLL_SECONDS)
            attempt.raise_if_ended()
        return None
    finally:
        turn.release()
