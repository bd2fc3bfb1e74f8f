"""The page of nodes: what runs where, the memory that is left, and why a model is waiting."""

from collections import defaultdict
from dataclasses import dataclass

from django.http import HttpRequest, HttpResponse

from inference_site.console.pages import page
from inference_site.registry.models import Replica
from inference_site.registry.nodes import Memory, Node
from inference_site.registry.placements import Placement, PlacementStatus


@dataclass(frozen=True)
class ShownPlacement:
    """A placement, with its replica if it has one."""

    placement: Placement
    replica: Replica | None

    @property
    def state(self) -> str:
        return self.replica.shown_state if self.replica else "waiting"


@dataclass(frozen=True)
class ShownDevice:
    """A device, with what is placed on it."""

    memory: Memory
    placements: list[ShownPlacement]

    @property
    def placed_bytes(self) -> int:
        """What stays there. The memory of one that is retiring may be another's already."""
        return sum(one.placement.share_bytes for one in self.placements if not one.placement.retiring)

    @property
    def left_bytes(self) -> int:
        return max(self.memory.usable_bytes - self.placed_bytes, 0)


def nodes(request: HttpRequest) -> HttpResponse:
    replicas = {replica.placement_id: replica for replica in Replica.objects.live().defer("log")}
    placed = defaultdict(list)
    for row in Placement.objects.select_related("model").order_by("model__name", "number", "pk"):
        for device in row.devices:
            placed[row.node, device].append(ShownPlacement(row, replicas.get(row.pk)))
    shown = [
        (node, [ShownDevice(memory, placed[node.name, memory.uuid]) for memory in node.memories])
        for node in Node.objects.defer("sizings")
    ]
    waiting = PlacementStatus.objects.filter(model__enabled=True).exclude(reason="").select_related("model")
    no_node = not any(node.is_up for node, _ in shown)
    return page(request, "nodes", "Nodes", nodes=shown, waiting=waiting.order_by("model__name"), no_node=no_node)
