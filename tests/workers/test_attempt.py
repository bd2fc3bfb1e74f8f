from engine.types.messages import Delta, Prompt
from inference_site.common.errors import Failure
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceOutput, Input
from inference_site.protocols.openai import completions
from workers.replica.attempt import Attempt


def attempt_at(prompts, n, output=None, **fields):
    spec = completions.parse({"model": "m", "prompt": ["a"] * prompts, "n": n, **fields}).spec
    return Attempt(Request(id="r", attempt=2, spec=spec, output=output))


def begin(attempt, salt=""):
    spec = attempt.row.spec
    return attempt.begin([Input(Prompt((1, 2)), spec.params)] * len(spec.sources), salt)


def test_a_later_attempt_asks_only_for_the_choices_that_are_unfinished():
    done = ChoiceOutput([5], "a", finish_reason="stop")
    attempt = attempt_at(2, 2, [done, done, done, ChoiceOutput([7, 8], "b")])
    (request,) = begin(attempt, "salt")
    assert request.resume == (None, (7, 8))
    added = attempt.add_delta(Delta(request.id, 1, 2, (9,), "c"))
    assert (added.index, added.offset, attempt.row.output[3]) == (3, 2, ChoiceOutput([7, 8, 9], "bc"))


def test_only_the_last_piece_of_a_request_waits_for_the_commit():
    attempt = attempt_at(1, 2)
    (request,) = begin(attempt)
    assert attempt.add_delta(Delta(request.id, 1, 0, (5,), "a", finish_reason="stop")) is not None
    assert not attempt.ended.is_set()
    assert attempt.add_delta(Delta(request.id, 0, 0, (6,), "b", finish_reason="length")) is None
    assert (attempt.ended.is_set(), attempt.status) == (True, "completed")


def test_one_failed_choice_fails_its_request_rather_than_shortening_it():
    attempt = attempt_at(1, 2)
    (request,) = begin(attempt)
    assert attempt.add_delta(Delta(request.id, 0, 0, (), "", finish_reason="error", error="not finite")) is None
    assert (attempt.status, attempt.error.status) == ("failed", 500)
    assert "not finite" in attempt.error.message


def test_a_grammar_that_fails_in_the_engine_is_the_fault_of_the_field_that_the_caller_sent():
    attempt = attempt_at(1, 1, response_format={"type": "json_object"})
    (request,) = begin(attempt)
    error = {"error": "structured_outputs can't be enforced", "error_param": "structured_outputs"}
    attempt.add_delta(Delta(request.id, 0, 0, (), "", finish_reason="error", **error))
    assert attempt.error == Failure(400, "invalid_value", "response_format can't be enforced", "response_format")
