"""A split model takes several GPUs of one node together: in a simulated fleet, and on a real node's pretended GPUs."""

import random

import pytest

from engine import LoadError
from inference_site.registry.placements import Placement
from tests.inference_site.conftest import model, redis, redis_url  # noqa: F401
from tests.workers.nvidia import needs_torch_with_cuda
from tests.workers.placement.fleet import fleet  # noqa: F401
from tests.workers.placement.simulation import World, node_of
from tests.workers.placement.test_shares import node  # noqa: F401
from workers.node.placement.turns import TURN_SECONDS
from workers.replica.worker import _load_command


def gpus_of(world, name):
    return sorted((one.node, one.gpu) for one in world.shares.values() if one.model == world.models[name].id)


def test_replicas_take_gpus_of_one_node_and_size_and_are_refused_when_too_few_have_room():
    world = World(node_of("a", 64, 80), node_of("b", 64, 24, 80, 80, 24, 80, 80), node_of("c", 64, 80, 24))
    world.add("split", 60, ranks=2, least=2, most=2)
    assert gpus_of(world.run(5), "split") == [("b", "GPU-1,GPU-2"), ("b", "GPU-4,GPU-5")]
    world.add("late", 30, ranks=2, least=1)
    assert not gpus_of(world.run(5), "late") and "fits on no set of 2 GPUs" in world.models["late"].status.reason


def test_a_reload_inherits_the_gpus_of_the_replica_that_it_replaces():
    (world := World(node_of("a", 64, 80, 80, 80))).add("m", 60, ranks=2, least=1)
    for ranks, gpus in ((2, 2), (3, 3), (1, 1)):
        world.run(5).change("m")
        world.set("m", ranks=ranks)
        ((_, taken),) = gpus_of(world.run(10), "m")
        assert world.serving("m") and len(taken.split(",")) == gpus


def test_a_split_model_on_demand_evicts_only_what_is_on_the_gpus_that_it_takes():
    world = World(node_of("a", 64, 24, 24, 24))
    for name in "xyz":
        world.add(name, 20)
        world.ask(name)
        world.run(8)
    world.add("split", 20, ranks=2)
    world.ask("split")
    assert [name for name in world.run(8).models if world.serving(name)] == ["z", "split"]


def test_busy_models_on_single_gpus_never_starve_a_split_one():
    for seed in range(10):
        chance, world = random.Random(seed), World(node_of("a", 64, 24, 24, 24, 24))
        for number, ranks in enumerate([4, 2, 1, 1, 1, 1, 1]):
            world.add(f"m{number}", chance.choice([10, 20]), ranks=ranks)
        for _ in range(300):
            for name in world.models:
                world.ask(name, chance.random() < 0.5)
            world.tick()
            waits = (world.now - waiting[0] for waiting in world.requests.values() if waiting)
            assert max(waits, default=0) <= len(world.models) * (TURN_SECONDS + 5), seed


@needs_torch_with_cuda
def test_a_model_that_fits_on_no_gpu_is_split_over_the_two_emptiest(node):
    node.has_gpus(15, 4, 15, total=16)
    with pytest.raises(LoadError, match="fits on no GPU"):
        node.start("large", "whole")
    with pytest.raises(LoadError, match="takes 4 GPUs of one size, and the node has 3"):
        node.start("large", "four", tensor_parallel_size=4)
    with pytest.raises(LoadError, match="doesn't divide the model's 32 attention heads"):
        node.start("large", "three", tensor_parallel_size=3)
    replica = node.start("large", tensor_parallel_size=2)
    assert _load_command(replica).gpu == Placement.objects.get().gpu == "GPU-0,GPU-2" and replica.context > 16384


def test_on_a_cpu_one_share_holds_all_ranks(node):
    whole, split = (node.start("small", str(n), tensor_parallel_size=n, max_model_len=4096) for n in (1, 2))
    assert split.gpu == "" and whole.gib + 0.4 < split.gib < whole.gib + 1
