"""`priority` orders one owner's waiting sequences, and means nothing to anyone else."""

import random

import pytest

from engine import LLM, InvalidRequest, SamplingParams
from engine.scheduling.scheduler import Scheduler
from tests.engine.scheduling.test_fairness import owned
from tests.engine.scheduling.test_scheduler import run_step, whole_cache


def simulate(seed, *, with_priorities):
    """Returns whose tokens each step had. An owner's sequences are of one size, so their order doesn't show."""
    chooser, ranks = random.Random(seed), random.Random(seed)
    scheduler = Scheduler(
        whole_cache(chooser.randint(8, 20), caching=False),
        token_budget=chooser.randint(4, 20),
        max_sequences=chooser.randint(1, 5),
    )
    shapes = {owner: (chooser.randint(1, 12), chooser.randint(1, 12)) for owner in "abc"}
    fresh, steps = [], []  # those that have never run, in order of arrival
    while len(steps) < 60 or scheduler.running or scheduler.waiting:
        while len(steps) < 60 and chooser.random() < 0.4:
            owner = chooser.choice("abc")
            fresh.append(one := owned(owner, *shapes[owner], low_priority=chooser.random() < 0.3))
            one.priority = ranks.choice([-(2**31), -1, 0, 0, 3]) if with_priorities else 0
            scheduler.add(one)
        steps.append(run_step(scheduler))
        for started in [one for one in fresh if one.cached_tokens is not None and not one.low_priority]:
            rivals = [one for one in fresh if one.owner == started.owner and not one.low_priority]
            ahead = sorted(rivals, key=lambda one: one.priority)
            assert all(one.cached_tokens is not None for one in ahead[: ahead.index(started)])
        fresh = [one for one in fresh if one.cached_tokens is None]
        assert len(steps) < 10_000
    return [[(one.owner, one.low_priority, start, end) for one, start, end in step] for step in steps]


@pytest.mark.parametrize("seed", range(100))
def test_an_owners_sequences_start_by_priority_and_no_owner_or_batch_gains_a_token(seed):
    assert simulate(seed, with_priorities=True) == simulate(seed, with_priorities=False)


def test_offline_prompts_start_by_priority_and_come_back_in_their_own_order(tiny):
    llm, params = LLM(tiny, max_num_seqs=1), SamplingParams(max_tokens=1)
    prompts = [[5] * 64 + [token] for token in range(10, 18)]
    results = llm.generate(prompts, params, priority=[0] * 7 + [-1], use_tqdm=False)
    assert [result.prompt_token_ids for result in results] == prompts
    assert [result.num_cached_tokens for result in results] == [64] * 7 + [0]
    assert llm.chat([{"role": "user", "content": "?"}], params, priority=1, use_tqdm=False)
    for bad in ([], [0] * 7, 2**31, 0.5):
        with pytest.raises(InvalidRequest, match="priority"):
            llm.generate(prompts, params, priority=bad)
