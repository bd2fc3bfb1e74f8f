"""What the planner is given and what it returns. Times are Unix times, and sizes are bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from inference_site.registry.sizings import Sizing


@dataclass(frozen=True, kw_only=True, slots=True)
class DeviceFacts:
    """A node's RAM, or one of its GPUs."""

    gpu: str  # its UUID. Empty is the RAM
    name: str  # "RAM", or as in "GPU 0"
    kind: str  # a model needs the same of all devices of a kind
    usable_bytes: int  # by all replicas together


@dataclass(frozen=True, kw_only=True, slots=True)
class NodeFacts:
    """A node, as it last reported itself."""

    name: str
    labels: frozenset[str] = frozenset()
    devices: Sequence[DeviceFacts]
    sizings: Mapping[int, Sizing]  # by model
    is_up: bool = True


@dataclass(frozen=True, kw_only=True, slots=True)
class Status:
    """Why a model lacks replicas. It is also all that the planner remembers from one plan to the next."""

    reason: str = ""
    is_blocked: bool = False  # it has no replica, and no node can take one
    short_since: float | None = None
    surplus_since: float | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelFacts:
    """An enabled model: where it may run, how many replicas it may have, and the work that there is for it."""

    id: int
    name: str
    sizing_key: str = ""
    saved: str = ""
    labels: frozenset[str] = frozenset()
    ranks: int = 1  # on GPUs, each of a replica's takes one
    per_node: int = 0  # replicas on each node. With 0, `least` and `most` count them over all nodes
    least: int = 0
    most: int = 1
    idle_seconds: float = 0
    requests: int = 0  # single ones, queued or on a replica that stays
    batch_rows: int = 0  # likewise
    has_failed: bool = False  # to load. It is then tried again without waiting for a request, which would be refused
    status: Status = Status()

    @property
    def work(self) -> int:
        return self.requests + self.batch_rows


@dataclass(frozen=True, kw_only=True, slots=True)
class Share:
    """A placement's part of a device, or of each of several GPUs, and how the replica in it is doing."""

    id: int = 0  # 0 until it is stored
    model: int
    node: str
    number: int
    gpu: str  # the UUIDs, with commas between. Empty is the RAM
    size: int  # on each
    replaces: int | None = None
    reload: bool = False
    is_retiring: bool = False
    is_outdated: bool = False
    is_live: bool = False  # whether it has a replica, in any state
    is_stuck: bool = False  # its replicas keep dying
    ready_at: float | None = None  # None unless its replica takes requests
    load_seconds: float = 0
    slots: int = 0  # how many sequences its replica runs at once
    used_at: float = 0  # when its replica last had work, or became ready
    heard_at: float = 0  # up to when `used_at` is known

    @property
    def serves(self) -> bool:
        return self.ready_at is not None


@dataclass(frozen=True, kw_only=True, slots=True)
class Refusal:
    """A replica that can't be had, and that operators and callers are to see as one that failed to load."""

    model: int
    node: str
    number: int
    error: str
    reload: bool  # whether it was to replace one that works


@dataclass(kw_only=True)
class Plan:
    """The changes to make to the placements, and every model's status."""

    start: list[Share] = field(default_factory=list)
    retire: dict[int, str] = field(default_factory=dict)  # the reason, by placement
    drop: list[int] = field(default_factory=list)  # placements whose node is gone, and so can't delete them
    refusals: list[Refusal] = field(default_factory=list)
    undecided: set[int] = field(default_factory=set)  # models whose refusals wait for a node to size them
    statuses: dict[int, Status] = field(default_factory=dict)
