"""Owners share sequence slots, blocks and the token budget, whatever the others ask for."""

import random
from collections import Counter

import pytest

from engine.scheduling.queue import MAX_LEAD
from engine.scheduling.scheduler import SLICE, Scheduler
from tests.engine.scheduling.test_scheduler import SIZE, run_step, sequence, whole_cache

ROOMS = pytest.mark.parametrize(("blocks", "max_sequences"), [(9999, 16), (120, 999)], ids=["few slots", "few blocks"])


def owned(owner, length, new_tokens, *, low_priority=False, token=1):
    one = sequence([token] * length, new_tokens, owner)
    one.owner, one.low_priority = owner, low_priority
    return one


def crowded(blocks, max_sequences, *, budget=64, low_priority=False, caching=True):
    """A scheduler that one owner has filled with long answers."""
    scheduler = Scheduler(whole_cache(blocks, caching=caching), token_budget=budget, max_sequences=max_sequences)
    for token in range(64):
        scheduler.add(owned("crowd", 8, 400, low_priority=low_priority, token=token))
    for _ in range(40):
        run_step(scheduler)
    assert scheduler.waiting
    return scheduler


def served(scheduler, steps, arrivals=lambda: None):
    tokens = Counter()
    for _ in range(steps):
        arrivals()
        for one, start, end in run_step(scheduler):
            tokens[one.owner] += end - start
    return tokens


@ROOMS
@pytest.mark.parametrize("low_priority", [False, True])
def test_a_short_request_beside_a_crowd_gets_a_token_in_every_step_from_the_first(blocks, max_sequences, low_priority):
    scheduler = crowded(blocks, max_sequences, low_priority=low_priority)
    scheduler.add(short := owned("other", 12, 30, low_priority=low_priority))
    for step in range(1, 31):
        run_step(scheduler)
        assert short.generated == step


def test_an_owner_that_is_alone_gets_every_slot_and_gets_them_back():
    scheduler = crowded(9999, 16)
    assert len(run_step(scheduler)) == 16
    for token in range(20):
        scheduler.add(owned("other", 4, 30, token=token))
    served(scheduler, 10)
    assert Counter(one.owner for one in scheduler.running) == {"crowd": 8, "other": 8}
    served(scheduler, 150)
    assert Counter(one.owner for one in scheduler.running) == {"crowd": 16}


@pytest.mark.parametrize("seed", range(20))
def test_owners_with_endless_prompts_get_equal_tokens_however_they_cut_them_into_requests(seed):
    chooser = random.Random(seed)
    scheduler = Scheduler(whole_cache(9999, caching=False), token_budget=64, max_sequences=16)
    shapes = {owner: (chooser.randint(60, 900), chooser.randint(1, 3)) for owner in "abcd"[: chooser.randint(2, 4)]}
    depths = {owner: chooser.randint(2, 20) for owner in shapes}

    def top_up():
        waiting = Counter(one.owner for one in scheduler.waiting)
        for owner, shape in shapes.items():
            for _ in range(depths[owner] - waiting[owner]):
                scheduler.add(owned(owner, *shape))

    tokens = served(scheduler, 400, top_up)
    assert tokens.total() == 400 * 64
    assert max(tokens.values()) - min(tokens[owner] for owner in shapes) <= 2 * 64


def test_anothers_long_prompt_never_pauses_a_stream_and_being_quiet_saves_up_no_claim():
    scheduler = Scheduler(whole_cache(99_999, caching=False), token_budget=64, max_sequences=16)
    scheduler.add(stream := owned("quiet", 1, 9999))
    scheduler.add(owned("busy", 99_999, 1))
    served(scheduler, 500)
    assert stream.generated == 500
    scheduler.add(owned("quiet", 99_999, 1))
    tokens = served(scheduler, 200)
    assert stream.generated == 700 and 0 < tokens["quiet"] - tokens["busy"] <= MAX_LEAD + 2 * 64


@pytest.mark.parametrize(("blocks", "max_sequences"), [(9999, 1), (650, 8)], ids=["one slot", "blocks for one"])
@pytest.mark.parametrize("caching", [False, True])
def test_owners_take_turns_when_only_one_sequence_fits(blocks, max_sequences, caching):
    scheduler = Scheduler(whole_cache(blocks, caching=caching), token_budget=64, max_sequences=max_sequences)
    first, second = owned("a", 1400, 1200), owned("b", 1400, 1200)
    scheduler.add(first)
    served(scheduler, 30)
    scheduler.add(second)
    served(scheduler, 23)
    assert second.generated > 0
    served(scheduler, 1000)
    assert min(first.generated, second.generated) > 200 and scheduler.preemptions < 1000 / SLICE / 4


def test_a_prompt_that_needs_the_whole_cache_is_not_starved_by_endless_short_ones():
    scheduler = crowded(120, 999, caching=False)
    scheduler.add(whole := owned("whole", 120 * SIZE - 20, 20))
    served(scheduler, 60, lambda: scheduler.add(owned(random.Random(scheduler.preemptions).choice("ab"), 8, 9)))
    assert whole.generated == 20


def test_nothing_is_preempted_in_vain():
    scheduler = Scheduler(whole_cache(40, caching=False), token_budget=64, max_sequences=8)
    for one in (*(owned("a", 4, 20) for _ in range(4)), owned("b", 4, 20)):
        scheduler.add(one)
    run_step(scheduler)
    scheduler.add(owned("b", 39 * SIZE, 1))
    served(scheduler, 10)
    assert scheduler.preemptions == 0


@pytest.mark.parametrize(("blocks", "max_sequences"), [(9999, 1), (255, 8)], ids=["one slot", "blocks for one"])
@pytest.mark.parametrize("caching", [False, True])
def test_a_long_request_ends_beside_an_owner_that_sends_one_short_request_after_another(blocks, max_sequences, caching):
    scheduler = Scheduler(whole_cache(blocks, caching=caching), token_budget=64, max_sequences=max_sequences)
    scheduler.add(long := owned("long", 250 * SIZE, 20))
    for step in range(200):
        if all(one is long for one in scheduler.running + scheduler.waiting) and long in scheduler.running:
            scheduler.add(owned("short", 25 * SIZE, 2, token=2 + step))
        run_step(scheduler)
    assert long.generated == 20
