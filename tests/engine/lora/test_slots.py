"""Adapters share their slots: a sequence runs only with its own, and none waits for ever."""

import random
from concurrent.futures import Future

import pytest

from engine.scheduling.lora import PATIENCE, TURN, LoraScheduler
from engine.scheduling.scheduler import Scheduler
from engine.types import LoadError, LoraAdapter
from tests.engine.scheduling.test_scheduler import sequence, whole_cache


class Machine:
    """A `LoraStore` whose reads take some steps, with the scheduler that it serves."""

    def __init__(self, slots, *, max_sequences=16, read_steps=0):
        self.count, self.rank, self.slots = slots, 16, {}
        self.scheduler = Scheduler(whole_cache(9999), token_budget=64, max_sequences=max_sequences)
        self.lora = LoraScheduler(self.scheduler, self)
        self.open, self.failed, self._reads, self._read_steps, self._clock = set(), set(), [], read_steps, 0

    def read(self, adapter):
        self._reads.append((self._clock + self._read_steps, adapter, future := Future()))
        self._finish_reads()
        return future

    def grow(self, rank):
        self.rank, self.slots = rank, {}

    def install(self, slot, adapter, weights):
        assert slot < self.count and adapter.rank <= self.rank and weights == adapter.digest
        self.slots.pop(slot, None)
        yield
        self.slots[slot] = adapter.digest

    def add(self, name, tokens, owner="", *, rank=8, low_priority=False):
        one = sequence([1] * 5, tokens, f"{name}")
        one.lora = name and LoraAdapter(name=name, folder="", digest=name, rank=rank)
        one.owner, one.low_priority = owner, low_priority
        self.open.add(one)
        self.lora.add(one)
        return one

    def end(self, one):
        self.open.remove(one)
        self.lora.remove(one)

    def step(self, count=1):
        for _ in range(count):
            self._clock += 1
            self._finish_reads()
            for one in self.lora.advance():
                self.failed.add(one)
                self.end(one)
            for chunk in self.scheduler.schedule():
                one = chunk.sequence
                assert one.lora is None or one.lora.digest in self.slots.values()
                if chunk.samples:
                    self.scheduler.record(one, 2)
                    if one.is_ending:
                        self.end(one)

    def _finish_reads(self):
        while self._reads and self._reads[0][0] <= self._clock:
            _, adapter, future = self._reads.pop(0)
            if future.cancelled():
                continue
            if adapter.name == "damaged":
                future.set_exception(LoadError("It is damaged."))
            else:
                future.set_result(adapter.digest)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("engine.scheduling.lora.IDLE_SECONDS", 0)
    monkeypatch.setattr("engine.scheduling.lora.COPYING_SECONDS", 999)


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_ends_and_only_a_damaged_adapter_fails(seed, monkeypatch):
    chooser = random.Random(seed)
    monkeypatch.setattr("engine.scheduling.lora.COPYING_SECONDS", chooser.choice([-1, 999]))
    machine = Machine(chooser.randint(1, 3), max_sequences=chooser.choice([2, 16]), read_steps=chooser.randint(0, 3))
    ranks = {None: 0, "damaged": 8, "a": 8, "b": 8, "c": 16, "d": 16, "e": 32, "f": 64}
    for _ in range(40):
        name, length, owner = chooser.choice(list(ranks)), chooser.choice([1, 9, 200]), chooser.choice("xyz")
        newest = machine.add(name, length, owner, rank=ranks[name], low_priority=chooser.random() < 0.3)
        machine.step(chooser.randrange(20))
        if newest in machine.open and chooser.random() < 0.2:
            machine.end(newest)
    for _ in range(9000):
        machine.step(bool(machine.open))
    assert not machine.open and not machine.lora.waiting
    assert all(one.lora.name == "damaged" for one in machine.failed)


def test_streams_go_on_while_an_adapter_is_read():
    machine = Machine(2, read_steps=20)
    streams = [machine.add("a", 999), machine.add(None, 999)]
    machine.step(25)
    before, new = [one.generated for one in streams], machine.add("b", 999)
    machine.step(25)
    assert new.generated and [one.generated - 25 for one in streams] == before


def test_endless_requests_for_the_loaded_adapters_keep_no_other_out_and_none_is_preempted():
    machine, waiter = Machine(2), None
    for step in range(80):
        machine.add("ab"[step % 2], 10)
        waiter = machine.add("c", 3) if step == 40 else waiter
        machine.step()
    assert waiter.generated == 3 and not machine.scheduler.preemptions


@pytest.mark.parametrize(("low_priority", "most_steps"), [(False, PATIENCE + 5), (True, 5)])
def test_long_answers_of_one_owner_make_way_for_another_and_then_carry_on(low_priority, most_steps):
    machine = Machine(2)
    crowd = [machine.add(name, 600, "crowd", low_priority=low_priority) for name in "abcd"]
    machine.step(TURN + 5)
    other = machine.add("e", 3, "other")
    machine.step(most_steps)
    assert other.generated == 3
    machine.step(2000)
    assert [one.generated for one in crowd] == [600] * 4


def test_a_batch_gets_a_turn_beside_an_answer_that_never_ends():
    machine = Machine(1)
    machine.add("a", 9999)
    row = machine.add("b", 20, "batch", low_priority=True)
    machine.step(300)
    assert not row.generated
    machine.step(400)
    assert row.generated == 20


def test_the_adapter_that_was_used_longest_ago_loses_its_slot():
    machine = Machine(2)
    for name in "abaca":
        machine.add(name, 1)
        machine.step(3)
    assert machine.lora.loads == 3
