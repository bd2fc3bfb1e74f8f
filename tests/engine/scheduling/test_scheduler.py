"""The order in which sequences run, and are preempted."""

from array import array

import pytest

from engine import SamplingParams
from engine.models.cache_spec import CacheSize
from engine.scheduling.cache import CacheManager
from engine.scheduling.scheduler import MAX_PASSED_OVER, Scheduler
from engine.scheduling.sequence import Sequence

SIZE = 4


def whole_cache(blocks, *, caching=True):
    return CacheManager(CacheSize((blocks,)), SIZE, caching=caching)


def sequence(tokens, new_tokens=1, salt=""):
    return Sequence("r", 0, SamplingParams(), array("i", tokens), len(tokens), len(tokens) + new_tokens, salt)


def run_step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        if chunk.samples:
            scheduler.record(chunk.sequence, 0)
            if chunk.sequence.length == chunk.sequence.max_length:
                scheduler.remove(chunk.sequence)
    return [(chunk.sequence, chunk.start, chunk.end) for chunk in chunks]


def test_a_long_prompt_is_chunked_into_what_the_running_sequences_leave():
    scheduler = Scheduler(whole_cache(20), token_budget=8, max_sequences=4)
    talking, long = sequence([1], 10), sequence(range(10))
    scheduler.add(talking)
    run_step(scheduler)
    scheduler.add(long)
    assert run_step(scheduler) == [(talking, 1, 2), (long, 0, 7)]
    assert run_step(scheduler) == [(talking, 2, 3), (long, 7, 10)]


def test_the_youngest_is_preempted_and_returns_ahead_of_newcomers():
    scheduler = Scheduler(whole_cache(2), token_budget=8, max_sequences=4)
    old, young, newcomer = sequence([1] * 4, 2), sequence([2] * 4, 2), sequence([3])
    for one in (old, young, newcomer):
        scheduler.add(one)
    run_step(scheduler)
    assert run_step(scheduler) == [(old, 4, 5)]
    assert run_step(scheduler) == [(young, 0, 5)]


def test_the_cache_gives_up_the_least_recently_used_ending_first():
    scheduler = Scheduler(whole_cache(5), token_budget=99, max_sequences=1)

    def cached(tokens):
        scheduler.add(one := sequence(tokens))
        run_step(scheduler)
        return one.cached_tokens

    assert [cached([1] * 9), cached([2] * 9), cached([3] * 5), cached([2] * 9), cached([1] * 9)] == [0, 0, 0, 8, 4]


@pytest.mark.parametrize(("group", "place"), [("crowd", 16), ("", 100)])
def test_a_group_of_many_choices_takes_turns_with_a_later_request(group, place):
    scheduler = Scheduler(whole_cache(9), token_budget=8, max_sequences=4)
    crowd, late = [sequence([1]) for _ in range(100)], sequence([2])
    for one in crowd:
        one.group = group
        scheduler.add(one)
    order = run_step(scheduler)
    scheduler.add(late)
    while scheduler.waiting:
        order += run_step(scheduler)
    assert [one for one, _, _ in order] == [*crowd[:place], late, *crowd[place:]]


def low_priority(tokens, new_tokens):
    one = sequence(tokens, new_tokens)
    one.low_priority = True
    return one


@pytest.mark.parametrize(("blocks", "max_sequences"), [(20, 2), (4, 8)], ids=["no slot", "no blocks"])
def test_a_normal_priority_request_starts_in_the_next_step_by_preempting_the_youngest_low_priority_one(
    blocks, max_sequences
):
    scheduler = Scheduler(whole_cache(blocks), token_budget=16, max_sequences=max_sequences)
    old, young, queued, normal = (
        low_priority([1] * 5, 3),
        low_priority([2] * 5, 3),
        low_priority([3] * 5, 3),
        sequence([4] * 5),
    )
    for one in (old, young, queued):
        scheduler.add(one)
    run_step(scheduler)
    scheduler.add(normal)
    assert run_step(scheduler) == [(normal, 0, 5), (old, 5, 6)]
    assert [one for one, _, _ in run_step(scheduler)] == [old, young]


def test_low_priority_prompts_keep_steps_short_only_while_a_normal_priority_request_runs():
    scheduler = Scheduler(whole_cache(99), token_budget=32, max_sequences=4)
    row, normal = low_priority(range(99), 1), sequence([1, 1], 2)
    scheduler.add(row)
    scheduler.add(normal)
    steps = [run_step(scheduler) for _ in range(3)]
    assert steps == [[(normal, 0, 2), (row, 0, 4)], [(normal, 2, 3), (row, 4, 8)], [(row, 8, 40)]]


@pytest.mark.parametrize(
    ("blocks", "max_sequences", "budget"), [(99, 2, 64), (6, 8, 64), (99, 8, 2)], ids=["slots", "blocks", "budget"]
)
def test_low_priority_requests_finish_one_at_a_time_under_endless_normal_load(blocks, max_sequences, budget):
    scheduler = Scheduler(whole_cache(blocks, caching=False), token_budget=budget, max_sequences=max_sequences)
    rows = [low_priority([i] * 6, 5) for i in range(4)]
    for row in rows:
        scheduler.add(row)
    for _ in range(len(rows) * (MAX_PASSED_OVER + 40)):
        while sum(not one.low_priority for one in scheduler.waiting) < 10:
            scheduler.add(sequence([9] * 6, 5))
        assert sum(one.low_priority for one, _, _ in run_step(scheduler)) <= 1
    assert [row.generated for row in rows] == [5] * 4
