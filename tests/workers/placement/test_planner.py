"""The planner, in a simulated fleet. Every second of every test checks that no device is over its memory."""

import random
from collections import Counter

import pytest

from inference_site.registry.sizings import Sizing
from tests.workers.placement.simulation import World, node_of, random_world
from workers.node.placement.planner import plan
from workers.node.placement.turns import BATCH_TURN_SECONDS, TURN_SECONDS


@pytest.fixture
def seeds(pytestconfig):
    return range(300 if pytestconfig.getoption("--long") else 12)


def is_quiet(made):
    return not (made.start or made.retire or made.drop)


def test_whatever_happens_no_device_is_over_its_memory_and_then_the_fleet_settles(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        world = random_world(chance, chance.randint(1, 4), chance.randint(2, 9))
        for _ in range(80):
            name, node, event = chance.choice(list(world.models)), chance.choice(list(world.nodes)), chance.random()
            if event < 0.5:
                world.ask(name, chance.choice([1, 1, 30]))
            elif event < 0.55:
                world.batch_rows[name] += 40
            elif event < 0.62:
                world.change(name, chance.choice([None, 1, 6, 30]))
                world.set(name, ranks=chance.choice([1, 1, 2]))
            elif event < 0.66:
                world.set_up(node, not world.nodes[node].is_up)
            elif event < 0.68:
                world.set(name, labels=frozenset(chance.sample("ab", chance.randint(0, 1))))
            elif event < 0.7:
                world.set(name, per_node=chance.randint(0, 2), least=chance.randint(0, 1))
            world.tick()
            models, nodes, shares, now = world.inputs
            assert plan(models[::-1], nodes[::-1], shares[::-1], now) == world.last, seed
            for share in world.last.start:
                model, node = models[share.model - 1], world.nodes[share.node]
                kind, *others = [device.kind for device in node.devices if device.gpu in share.gpu.split(",")]
                assert others == [kind] * (model.ranks - 1 if share.gpu else 0), seed
                assert node.is_up and model.labels <= node.labels, seed
                assert share.size >= node.sizings[model.id].needs[kind].least_bytes, seed
        world.requests.clear()
        world.batch_rows.clear()
        world.run(100).now += 400
        world.run(20)
        assert all(is_quiet(world.run(1).last) for _ in range(5)), seed
        for name, model in world.models.items():
            assert model.per_node or len(world.serving(name)) <= model.least, seed
            assert model.per_node or len(world.serving(name)) == model.least or model.status.reason, seed


def test_under_any_overload_no_model_starves_and_no_turn_is_cut_short(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        world = World(*(node_of(name, chance.choice([8, 10])) for name in "ab"[: chance.randint(1, 2)]))
        names = [f"m{number}" for number in range(chance.randint(3, 8))]
        for name in names:
            world.add(name, chance.choice([1, 2, 3, 5, 8]), shortens=chance.random() < 0.3)
        rates = {name: chance.choice([0.02, 0.2, 0.5]) for name in names[1:]}
        world.batch_rows.update({name: 10**6 for name in names if name not in rates or chance.random() < 0.2})
        start, longest = world.now, len(names) * (TURN_SECONDS + 5)
        while world.batch_rows["m0"] == 10**6 or world.now < start + 2 * longest:
            assert world.now < start + (len(world.batch_rows) + 1) * BATCH_TURN_SECONDS + 2 * longest, seed
            for name, rate in rates.items():
                world.ask(name, chance.random() < rate)
            world.tick()
            assert all(world.now - waiting[0] <= 2 * longest for waiting in world.requests.values() if waiting), seed
        assert all(seconds >= TURN_SECONDS for _, seconds in world.ended_turns), seed


def test_an_on_demand_model_loads_for_a_request_and_unloads_when_it_has_been_idle():
    (world := World(node_of("a", 8))).add("m", 1, idle_seconds=20)
    assert not world.run(5).shares
    world.ask("m")
    assert world.run(15).serving("m") == ["a"] and world.longest_wait == 3
    world.ask("m")
    assert world.run(19).serving("m") and not world.run(4).shares


def test_the_model_that_was_used_longest_ago_gives_way():
    world = World(node_of("a", 3))
    for name in "wxyz":
        world.add(name, 1)
    for name in "wxywz":
        world.ask(name)
        world.run(5)
    assert [name for name in "wxyz" if world.serving(name)] == ["w", "y", "z"]


def test_a_waiting_model_is_told_whose_turn_it_waits_for():
    world = World(node_of("a", 1))
    for name in "xyz":
        world.add(name, 1)
        world.ask(name, 100)
        world.run(2)
    assert world.models["y"].status.reason == "It is next on a, when the turn of x is over."
    assert "behind" in world.models["z"].status.reason and not world.models["z"].status.is_blocked


def test_batches_take_turns_in_long_runs_and_a_caller_waits_for_none_of_them():
    world = World(node_of("a", 1))
    for name in "wxyz":
        world.add(name, 1)
    world.batch_rows.update(dict.fromkeys("xyz", 10**6))
    world.run(4 * BATCH_TURN_SECONDS)
    assert [name for name, _ in world.ended_turns] == ["x", "y", "z"]
    assert min(seconds for _, seconds in world.ended_turns) >= BATCH_TURN_SECONDS
    world.ask("w")
    assert not world.run(TURN_SECONDS).requests["w"]


def test_a_model_grows_with_its_queue_across_nodes_and_shrinks_to_its_least():
    (world := World(*(node_of(name, 8) for name in "abcd"))).add("m", 1, least=1, most=3, idle_seconds=30)
    world.run(5).ask("m", 6)
    assert len(world.run(10).serving("m")) == 1  # a burst isn't worth a load
    world.ask("m", 200)
    assert world.run(10).serving("m") == ["a", "b", "c"]
    assert len(world.run(20).serving("m")) == 3 and len(world.run(30).serving("m")) == 1


def test_an_extra_replica_gives_way_at_once_to_a_model_that_has_none():
    world = World(node_of("a", 2))
    world.add("busy", 1, most=2)
    world.add("other", 1)
    world.ask("busy", 1000)
    assert len(world.run(10).serving("busy")) == 2
    world.ask("other")
    assert not world.run(5).requests["other"] and world.serving("busy") == ["a"]


def test_each_model_lands_where_it_fits_and_none_is_refused_for_the_nodes_where_it_does_not():
    world = World(node_of("cpu", 8, labels=["eu"]), node_of("gpu", 64, 24))
    world.add("everywhere", 1, per_node=1)
    world.add("cuda", 1, device="cuda", per_node=1)
    world.add("large", 15, per_node=1)
    world.add("labelled", 1, labels=frozenset(["eu"]), per_node=1)
    world.add("counted", 1, least=1)
    placed = {name: world.run(1).run(3).serving(name) for name in list(world.models)}
    assert list(placed.values()) == [["cpu", "gpu"], ["gpu"], ["gpu"], ["cpu"], ["gpu"]]
    assert not world.last.refusals and "On cpu: The GPU can't be used." in world.models["cuda"].status.reason
    world.set_up("gpu", False)
    assert world.run(4).serving("counted") == ["cpu"]
    assert [(one.model, one.node) for one in world.last.refusals] == [(2, "cpu"), (3, "cpu")]


def test_a_model_that_could_never_load_is_refused_before_anyone_calls_it():
    world = World(node_of("a", 8))
    world.add("resident", 6, per_node=1)
    world.add("m", 3)
    world.add("lost", 1, labels=frozenset(["x"]))
    (refusal,) = world.run(1).last.refusals
    assert "RAM has 2.0 GiB left, and it needs 3.0 GiB. Other replicas hold 6.0 GiB" in refusal.error
    assert world.models["m"].status.is_blocked and world.models["lost"].status.reason.endswith("has the labels x.")


def test_a_model_waits_for_a_gpu_node_to_size_it_and_moves_on_from_one_where_it_fails():
    (world := World(node_of("cpu", 8), node_of("gpu", 8, 24))).add("m", 1, least=1)
    sizing = world.nodes["gpu"].sizings.pop(1)
    assert not world.run(3).shares and world.last.undecided == {1}
    world.nodes["gpu"].sizings[1] = Sizing(key=sizing.key, saved="", problem="Its weights are damaged.")
    assert world.run(3).serving("m") == ["cpu"]


def test_a_model_that_must_always_run_takes_the_room_of_one_that_follows_demand():
    (world := World(node_of("a", 4))).add("guest", 3)
    world.ask("guest", 1000)
    world.run(3).add("resident", 2, per_node=1)
    assert world.run(5).serving("resident") == ["a"] and not world.serving("guest")


@pytest.mark.parametrize("counts", [{"per_node": 1}, {"least": 8, "most": 8}], ids=["on each node", "in all"])
@pytest.mark.parametrize(("ram", "fewest"), [(8, 8), (3, 6)], ids=["with room", "without"])
def test_a_reload_rolls_across_nodes_and_loads_first_where_there_is_room(counts, ram, fewest):
    (world := World(*(node_of(name, ram) for name in "abcdefgh"))).add("m", 2, **counts)
    world.run(4).change("m")
    assert len(world.run(1).last.start) == 1 and not world.run(1).last.start  # one tries the change for all
    assert min(len(world.run(1).serving("m")) for _ in range(40)) == fewest
    assert Counter(one.version for one in world.processes.values()) == {"++": 8}


def test_a_reload_in_place_keeps_its_memory_from_a_model_that_is_waiting_for_some():
    world = World(node_of("a", 3))
    world.add("waiting", 2, labels=frozenset(["x"]), per_node=1)
    world.add("m", 2, per_node=1)
    world.run(4).set("waiting", labels=frozenset())
    world.change("m")
    assert world.run(8).serving("m") == ["a"] and world.loads == {2: 2}


def test_a_change_that_one_node_has_no_room_for_is_refused_before_any_replica_is_touched():
    (world := World(node_of("a", 64), node_of("b", 8))).add("m", 2, per_node=1)
    world.run(4).change("m", 10)
    assert is_quiet(world.run(1).last) and [(one.node, one.reload) for one in world.last.refusals] == [("b", True)]


def test_a_model_whose_labels_change_serves_until_it_has_loaded_on_its_new_node():
    (world := World(node_of("a", 8, labels=["old"]), node_of("b", 8, labels=["new"]))).add("m", 2, per_node=1)
    world.set("m", labels=frozenset(["old"]))
    world.run(4).set("m", labels=frozenset(["new"]))
    assert all(world.run(1).serving("m") for _ in range(6)) and world.serving("m") == ["b"]
