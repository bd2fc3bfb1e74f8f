"""Which prefixes can be reused when layers keep only a window or a state, and how the kinds share their memory."""

import pytest

from engine.models.cache_spec import CacheSize, TableSpec
from engine.scheduling.cache import CacheManager
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.states import REWRITTEN_TOKENS
from tests.engine.scheduling.test_scheduler import run_step, sequence

BLOCK, WINDOW, BUDGET = 32, 64, 256
SLIDING = [TableSpec(), *[TableSpec(0, WINDOW)] * 5]
SYSTEM = list(range(1000))


def new_scheduler(kind, blocks=400, states=12, max_sequences=8):
    size, tables = (CacheSize((blocks,)), SLIDING) if kind == "windows" else (CacheSize((blocks,), states), SLIDING[:1])
    cache = CacheManager(size, BLOCK, tables=tables, longest_chunk=BUDGET)
    return Scheduler(cache, token_budget=BUDGET, max_sequences=max_sequences)


def run(scheduler, *prompts, new_tokens=1):
    """Runs prompts that arrive together. Returns their cached tokens, and checks that no others were skipped."""
    sequences, firsts = [sequence(prompt, new_tokens) for prompt in prompts], {}
    for one in sequences:
        scheduler.add(one)
    while scheduler.running or scheduler.waiting:
        firsts = {one: start for one, start, _ in run_step(scheduler)} | firsts
    assert all(one.cached_tokens == firsts[one] for one in sequences)
    return [one.cached_tokens for one in sequences]


kinds = pytest.mark.parametrize("kind", ["windows", "states"])


@kinds
def test_a_chats_next_turn_starts_at_the_end_of_the_last_answer(kind):
    run(scheduler := new_scheduler(kind), SYSTEM, new_tokens=300)
    assert run(scheduler, SYSTEM + [0] * 300 + [7] * 50) == [1280]


@kinds
@pytest.mark.parametrize("length", [992, 995, 1000])
def test_a_next_turn_whose_template_rewrites_the_last_starts_near_that_prompts_end(kind, length):
    run(scheduler := new_scheduler(kind, blocks=220, states=5), SYSTEM[:length], new_tokens=3000)
    assert run(scheduler, SYSTEM[: length - REWRITTEN_TOKENS] + [7] * 200) == [960]


@kinds
def test_a_shared_system_prompt_is_computed_at_most_twice_though_each_request_fills_the_cache(kind):
    scheduler = new_scheduler(kind, blocks=330, states=5)
    cached = [run(scheduler, SYSTEM + [user] * 3000)[0] for user in range(6)]
    assert cached[2:] == [992] * 4


@kinds
def test_requests_that_arrive_together_share_their_prefix(kind):
    assert min(run(new_scheduler(kind), *[SYSTEM] * 6)[1:]) >= 960
    assert run(new_scheduler(kind), *(SYSTEM + [user] * 60 for user in range(6)))[2:] == [992] * 4


@kinds
def test_a_preempted_sequence_loses_less_than_a_block(kind):
    scheduler, long = new_scheduler(kind, max_sequences=1), sequence(SYSTEM, 500)
    long.low_priority = True
    scheduler.add(long)
    while long.computed < 1300:
        run_step(scheduler)
    scheduler.add(other := sequence([5] * 100))
    assert [run_step(scheduler), run_step(scheduler)] == [[(other, 0, 100)], [(long, 1280, 1301)]]


@kinds
def test_a_long_prompt_does_not_push_a_chat_out_with_what_it_leaves_behind(kind):
    run(scheduler := new_scheduler(kind, states=5), SYSTEM)
    run(scheduler, [1] * 6000)
    assert run(scheduler, SYSTEM + [7] * 50) >= [960]


def test_the_blocks_of_one_long_context_serve_many_short_sequences_at_once():
    scheduler = new_scheduler("windows", blocks=256 + 5 * 11, max_sequences=64)
    run(scheduler, [1] * (256 * BLOCK - 1))
    for user in range(50):
        scheduler.add(sequence([user] * 4, 20))
    assert len(run_step(scheduler)) == 50 and not scheduler.preemptions
