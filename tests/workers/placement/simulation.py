"""A fleet that exists only as numbers: it follows the planner's plans, loads, answers and drains as nodes do."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from engine.types import MemoryNeeds
from inference_site.registry.sizings import Sizing
from workers.node.placement.facts import DeviceFacts, ModelFacts, NodeFacts, Share
from workers.node.placement.ledger import GIB, may_start
from workers.node.placement.planner import plan

SLOTS = 4  # requests that a replica finishes in a second


def needs_of(gib, *, gpu=None, shortens=False):
    """`gpu` is the size of the card."""
    size = int(gib * GIB)
    least, modest = (size // 2, size * 3 // 4) if shortens else (size, size)
    limit = gpu and int(0.9 * gpu)
    steps = {"least_bytes": least, "modest_bytes": modest, "whole_bytes": size}
    return MemoryNeeds(**steps, extra_bytes=size // 2 if shortens else 0, gpu_limit_bytes=limit)


def node_of(name, ram, *gpus, labels=()):
    devices = [DeviceFacts(gpu="", name="RAM", kind="RAM", usable_bytes=int(ram * GIB))]
    for index, gib in enumerate(gpus):
        devices.append(DeviceFacts(gpu=f"GPU-{index}", name=f"GPU {index}", kind=f"GPU {gib}", usable_bytes=gib * GIB))
    return NodeFacts(name=name, labels=frozenset(labels), devices=devices, sizings={})


def sizing_of(node, gib, *, device="auto", shortens=False, key=""):
    gpus = [one for one in node.devices if one.gpu and device != "cpu"]
    if device == "cuda" and not gpus:
        return Sizing(key=key, saved="", problem="The GPU can't be used.")
    needs = {one.kind: needs_of(gib, gpu=one.usable_bytes, shortens=shortens) for one in gpus}
    return Sizing(key=key, saved="", needs=needs or {"RAM": needs_of(gib, shortens=shortens)})


@dataclass
class Process:
    started_at: float
    version: str
    used_at: float = 0
    exits_at: float | None = None


class World:
    def __init__(self, *nodes, load_seconds=2, drain_seconds=1):
        self.now, self.load_seconds, self.drain_seconds = 1000.0, load_seconds, drain_seconds
        self.nodes = {node.name: node for node in nodes}
        self.models, self.shares, self.processes, self._versions, self._sizes = {}, {}, {}, {}, {}
        self.requests, self.batch_rows = defaultdict(list), Counter()  # each request is the time at which it came
        self.loads, self.longest_wait, self.ended_turns = Counter(), 0, []
        self.last, self._next_id = None, 1

    def add(self, name, gib, *, device="auto", shortens=False, **facts):
        self.models[name] = ModelFacts(id=len(self.models) + 1, name=name, **{"idle_seconds": 300} | facts)
        self.change(name, gib, device=device, shortens=shortens)

    def change(self, name, gib=None, **options):
        """Gives a model new engine settings, and has every node size it."""
        self._sizes[name] = (gib, options) if gib else self._sizes[name]
        model, (gib, options) = self.set(name, sizing_key=self.models[name].sizing_key + "+"), self._sizes[name]
        for node in self.nodes.values():
            node.sizings[model.id] = sizing_of(node, gib, key=model.sizing_key, **options)

    def set(self, name, **facts):
        self.models[name] = replace(self.models[name], **facts)
        return self.models[name]

    def ask(self, name, count=1):
        self.requests[name] += [self.now] * count

    def set_up(self, node, is_up):
        """A node that goes down takes its processes along."""
        self.nodes[node] = replace(self.nodes[node], is_up=is_up)
        self.processes = {pk: one for pk, one in self.processes.items() if is_up or self.shares[pk].node != node}

    def serving(self, name):
        return sorted(one.node for one in self._facts() if one.model == self.models[name].id and self._takes_work(one))

    def run(self, seconds):
        for _ in range(seconds):
            self.tick()
        return self

    def tick(self):
        self.now += 1
        self.plan()
        self._follow()
        self._answer()
        self._check_memory()

    def plan(self):
        models = [
            replace(one, requests=len(self.requests[name]), batch_rows=self.batch_rows[name])
            for name, one in self.models.items()
        ]
        self.inputs = models, list(self.nodes.values()), self._facts(), self.now
        made = self.last = plan(*self.inputs)
        by_id = {one.id: one for one in models}
        for pk in made.drop:
            del self.shares[pk]
        for share in self.inputs[2]:
            if why := made.retire.get(share.id):
                assert not share.is_retiring
                self.shares[share.id] = replace(self.shares[share.id], is_retiring=True)
                if "needs its room" in why and by_id[share.model].work:
                    self.ended_turns.append((by_id[share.model].name, self.now - (share.ready_at or self.now)))
        for share in made.start:
            self.shares[self._next_id] = replace(share, id=self._next_id)
            self._versions[self._next_id] = by_id[share.model].sizing_key
            self._next_id += 1
        for name, model in self.models.items():
            if made.statuses[model.id] != model.status:
                self.set(name, status=made.statuses[model.id])

    def _facts(self):
        keys, facts = {one.id: one.sizing_key for one in self.models.values()}, []
        for pk, share in self.shares.items():
            state = {"is_outdated": self._versions[pk] != keys[share.model], "used_at": self.now, "heard_at": self.now}
            if process := self.processes.get(pk):
                ready_at = process.started_at + self.load_seconds
                state |= {"is_live": True, "used_at": max(process.used_at, min(ready_at, self.now))}
                if ready_at <= self.now and process.exits_at is None:
                    state |= {"ready_at": ready_at, "load_seconds": self.load_seconds, "slots": SLOTS, "reload": False}
            facts.append(replace(share, **state))
        return facts

    def _takes_work(self, share):
        return share.serves and not share.is_retiring

    def _follow(self):
        for pk, share in list(self.shares.items()):
            if share.is_retiring and (process := self.processes.get(pk)) and process.exits_at is None:
                process.exits_at = self.now + self.drain_seconds
            if share.is_retiring and (pk not in self.processes or self.processes[pk].exits_at <= self.now):
                self.processes.pop(pk, None)
                del self.shares[pk]
        for pk, share in self.shares.items():
            is_due = pk not in self.processes and self.nodes[share.node].is_up
            if is_due and all(self._has_room(share, place) for place in _places(share)):
                self.processes[pk] = Process(self.now, self._versions[pk])
                self.loads[share.model] += 1

    def _has_room(self, share, place):
        there = [self.shares[one] for one in self.processes if place in _places(self.shares[one])]
        leaving, held = sum(one.size for one in there if one.is_retiring), sum(one.size for one in there)
        return may_start(share.size, staying=held - leaving, leaving=leaving, usable=self._usable(place))

    def _answer(self):
        names = {one.id: name for name, one in self.models.items()}
        for share in filter(self._takes_work, self._facts()):
            name = names[share.model]
            done, self.requests[name] = self.requests[name][:SLOTS], self.requests[name][SLOTS:]
            self.batch_rows[name] -= (rows := min(self.batch_rows[name], SLOTS - len(done)))
            if done or rows:
                self.processes[share.id].used_at = self.now
            self.longest_wait = max([self.longest_wait, *(self.now - at for at in done)])

    def _usable(self, place):
        return next(one.usable_bytes for one in self.nodes[place[0]].devices if one.gpu == place[1])

    def _check_memory(self):
        """Neither the processes on a device nor the shares that are to stay there ever take more than it has."""
        running, staying = Counter(), Counter()
        for pk, share in self.shares.items():
            for place in _places(share):
                running[place] += share.size * (pk in self.processes)
                staying[place] += share.size * (not share.is_retiring)
        for place in running:
            assert max(running[place], staying[place]) <= self._usable(place), (self.now, place)


def _places(share: Share):
    return [(share.node, gpu) for gpu in share.gpu.split(",")]


def random_world(random, nodes, models):
    """Nodes of several sizes, some with GPUs or labels, and models of every kind."""
    world = World(load_seconds=random.randint(1, 5), drain_seconds=random.randint(0, 3))
    for number in range(nodes):
        gpus = [random.choice([24, 80])] * random.choice([0, 0, 1, 2, 8])
        labels = [label for label in "ab" if random.random() < 0.6]
        world.nodes[f"n{number:03}"] = node_of(f"n{number:03}", random.choice([8, 16, 64]), *gpus, labels=labels)
    for number in range(models):
        least = random.choice([0, 0, 0, 0, 1, 2])
        counts = {"least": least, "most": max(least, 1) + random.choice([0, 0, 2])}
        world.add(
            f"m{number}",
            random.choice([1, 2, 3, 5, 7, 15, 20, 45]) * random.uniform(0.9, 1.1),
            device=random.choice(["auto", "auto", "cpu", "cuda"]),
            shortens=random.random() < 0.5,
            labels=frozenset(label for label in "ab" if random.random() < 0.2),
            ranks=random.choice([1, 1, 1, 2, 4]),
            idle_seconds=random.choice([0, 5, 300]),
            **({"per_node": random.choice([1, 2])} if number == 0 and random.random() < 0.5 else counts),
        )
    return world
