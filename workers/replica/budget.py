"""Keeps a key within its budget: before a request starts, the most that it could cost is set aside for it."""

from threading import Lock

from inference_site.jobs.limits import reserve_tokens, tokens_left
from inference_site.jobs.values import Input
from workers.replica.attempt import Attempt
from workers.replica.bounds import most_tokens, within_budget
from workers.replica.database import Database

POLL_SECONDS = 0.1


def await_budget(attempt: Attempt, inputs: list[Input], database: Database, turn: Lock) -> list[Input]:
    """Returns the inputs as the key can afford them, once its running requests leave it enough. Raises `ApiError`.

    `turn` is the key's lock, so that only one of its requests keeps asking.
    """
    row = attempt.row
    if not attempt.may_have_budget or database.run(tokens_left, row.key_id) is None:
        return inputs
    if row.reserved_tokens is not None:  # an earlier attempt's. Two that kept theirs could wait for each other
        database.run_unsynced(row.reserve, None)
    while not turn.acquire(timeout=1):
        attempt.raise_if_ended()
    try:
        while (left := database.run(tokens_left, row.key_id)) is not None:
            affordable = within_budget(inputs, row.spec, left)
            if database.run_unsynced(reserve_tokens, row, most_tokens(affordable)):
                return affordable
            attempt.ended.wait(POLL_SECONDS)
            attempt.raise_if_ended()
        return inputs
    finally:
        turn.release()
