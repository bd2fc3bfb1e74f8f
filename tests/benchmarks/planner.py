"""The planner's time for one plan, in a simulated fleet of mixed nodes and models."""

import random
import time

from tests.workers.placement.simulation import random_world
from workers.node.placement.planner import plan


def at_scale(folder, models, nodes, seed):
    chance = random.Random(seed)
    world = random_world(chance, nodes, models)

    def measured(case):
        world.tick()
        began, processor = time.perf_counter(), time.process_time()
        made = plan(*world.inputs)
        seconds = {"seconds": round(time.perf_counter() - began, 3), "cpu_s": round(time.process_time() - processor, 3)}
        waiting = sum(bool(status.reason) for status in made.statuses.values())
        counts = {"started": len(made.start), "retired": len(made.retire), "short_of_replicas": waiting}
        return {"case": case, "placements": len(world.inputs[2]), **counts, **seconds}

    for name in world.models:
        world.ask(name, 400)
    yield measured("all models at once, on empty nodes")
    yield from (measured("the same, while they load and grow") for _ in range(2) if world.run(4))
    for name in chance.sample(list(world.nodes), nodes // 2):
        world.set_up(name, False)
    yield measured("half of the nodes die")
    world.run(12)
    yield measured("models take turns on the rest")
