"""The pooling scheduler: budgets, fair shares and priorities."""

import random
from collections import Counter

import pytest

from engine.scheduling.packing import LOW_PRIORITY_TURN, OLDEST_TURN, PoolingJob, PoolingScheduler

BUDGET, INPUTS, STAGES = 100, 8, 5


def scheduler_of(*jobs):
    scheduler = PoolingScheduler(token_budget=BUDGET, max_inputs=INPUTS, stages=STAGES)
    for job in jobs:
        scheduler.add(job)
    return scheduler


def run(scheduler):
    step = scheduler.schedule()
    for piece in step.pieces if step else ():
        if not piece.job.tokens_left:
            scheduler.remove(piece.job)
    return step


def tokens_served(scheduler, steps):
    served = Counter()
    for step in (run(scheduler) for _ in range(steps)):
        for piece in step.pieces:
            served[piece.job.owner] += piece.rows * len(step.stages or range(STAGES)) / STAGES
    return served


@pytest.mark.parametrize("seed", range(20))
def test_every_input_runs_once_and_in_order_within_the_budget(seed):
    rng, scheduler, ran, aborted = random.Random(seed), scheduler_of(), {}, set()
    for number in range(10_000):
        if number < 60:
            lengths = [rng.choice([1, 9, 40, 100, 101, 700]) for _ in range(rng.randint(1, 12))]
            scheduler.add(
                job := PoolingJob(str(number), lengths, rng.choice("abc"), rng.randint(0, 1), rng.random() < 0.3)
            )
            ran[job] = []
        if rng.random() < 0.02 and (job := rng.choice(list(ran))).tokens_left and job not in aborted:
            scheduler.remove(job)
            aborted.add(job)
        if (step := run(scheduler)) is None and number >= 60:
            break
        if step and not step.stages:
            assert sum(piece.rows for piece in step.pieces) <= BUDGET
            assert sum(piece.end - piece.first for piece in step.pieces) <= INPUTS
        for job, first, end in step.pieces if step else ():
            ran[job] += [(index, stage) for index in range(first, end) for stage in step.stages or range(STAGES)]
    for job in ran.keys() - aborted:
        assert ran[job] == [(index, stage) for index in range(len(job.lengths)) for stage in range(STAGES)]


@pytest.mark.parametrize("length", [20, 100, 450])
def test_owners_get_equal_tokens_whatever_they_send(length):
    many = [PoolingJob(str(i), [length] * 500, "many") for i in range(10)]
    served = tokens_served(scheduler_of(*many, PoolingJob("", [25] * 5000, "one")), 200)
    assert abs(served["many"] - served["one"]) <= 2 * BUDGET


@pytest.mark.parametrize("owner", ["same", "other"])
@pytest.mark.parametrize("length", [50, 5000])
def test_a_query_passes_a_batch_and_a_long_input(owner, length):
    scheduler = scheduler_of(PoolingJob("batch", [length] * 100, "same"))
    for _ in range(10):
        run(scheduler)
        scheduler.add(query := PoolingJob("query", [7], owner))
        run(scheduler), run(scheduler)
        assert not query.tokens_left


def test_small_requests_never_starve_a_large_one():
    scheduler = scheduler_of(large := PoolingJob("large", [BUDGET] * 3))
    for number in range(3 * OLDEST_TURN):
        scheduler.add(PoolingJob(str(number), [BUDGET - 1]))
        run(scheduler)
    assert not large.tokens_left


def test_a_lower_priority_number_goes_first():
    scheduler = scheduler_of(PoolingJob("small", [60]), PoolingJob("urgent", [BUDGET] * 5, priority=-1))
    assert [run(scheduler).pieces[0].job.id for _ in range(6)] == ["urgent"] * 5 + ["small"]


def test_low_priority_gives_way_but_is_not_starved():
    scheduler = scheduler_of(PoolingJob("", [50] * 999, "low", low_priority=True), PoolingJob("", [50] * 999, "normal"))
    assert tokens_served(scheduler, LOW_PRIORITY_TURN) == {"low": BUDGET, "normal": (LOW_PRIORITY_TURN - 1) * BUDGET}
