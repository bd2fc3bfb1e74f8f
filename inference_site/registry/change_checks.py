"""Has a node check a model, or a change to one, before the change is saved.

Where no node answers in time the change goes ahead, and is reverted if it can't be loaded.
"""

import time
from dataclasses import dataclass, field

from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Check, Node

POLL_SECONDS = 0.2
WAIT_SECONDS = 60


def best_node_for(model: ServedModel) -> str:
    """Returns the node with a model's labels that runs it, or else could, or else is largest. Empty if none is up."""
    running = set(Replica.objects.ready().filter(model=model.pk).values_list("node", flat=True))

    def drawbacks(node: Node) -> tuple[bool, bool, bool, int]:
        sizing, largest = (node.sizings or {}).get(model.pk), max((one.total_bytes for one in node.memories), default=0)
        has_gpu = any(memory.uuid for memory in node.memories)
        return node.name not in running, not sizing or bool(sizing.problem), not has_gpu, -largest

    labelled = [node for node in Node.objects.up() if set(model.node_labels).issubset(node.labels or ())]
    return min(labelled, key=drawbacks).name if labelled else ""


@dataclass
class ChangeCheck:
    """A node's check of one change, and the wait for its answer. With no `check`, it finds no problem."""

    check: Check | None = None  # None where there is nothing to check, or no node to ask
    changed: list[str] = field(default_factory=list)
    deadline: float = field(default_factory=lambda: time.monotonic() + WAIT_SECONDS)

    @classmethod
    def of_change(cls, model: ServedModel) -> "ChangeCheck":
        """Starts the check of a model that has been edited, and not yet saved."""
        stored = model.row().first()
        if stored is None or model.working is None or model.engine_config() == stored.engine_config():
            return cls()
        return cls._ask(model, model.changes_from(stored.settings))

    @classmethod
    def of_untried(cls, model: ServedModel) -> "ChangeCheck":
        """Starts the check of a model that has never worked, if it is new or its engine's settings have been edited."""
        stored, config = model.row().first(), model.engine_config()
        if (stored and config == stored.engine_config()) or not (node := best_node_for(model)):
            return cls()
        check = Check.ask(config, only_on=node, with_weights=config.load_format != "dummy")
        return cls(check, model.changes_from(stored.settings if stored else {}))

    @classmethod
    def of_action(cls, model: ServedModel, action: str) -> "ChangeCheck":
        """Starts the check of what a restart or an update would load in place of a running model."""
        if action not in ("restart", "update") or not model.is_ready():
            return cls()
        candidate = model.row().get()
        candidate.wants_newest |= action == "update"
        return cls._ask(candidate, [])

    @classmethod
    def _ask(cls, model: ServedModel, changed: list[str]) -> "ChangeCheck":
        """Asks a node that runs the model or could, since another may lack its folder or the memory for it."""
        if not (node := best_node_for(model)):
            return cls()
        config = model.engine_config()
        # If the folder stays the same, no revert could mend its weights, so they are checked too.
        in_place = "source" not in changed and config.load_format != "dummy"
        return cls(Check.ask(config, only_on=node, with_weights=in_place), changed)

    def is_pending(self) -> bool:
        """Polls the check, and tells whether to keep waiting for it."""
        return self.check is not None and time.monotonic() < self.deadline and not self.check.poll().done

    def wait(self) -> "ChangeCheck":
        """Blocks until the node has answered or the time is up, and returns itself."""
        while self.is_pending():
            time.sleep(POLL_SECONDS)
        return self

    @property
    def problem(self) -> str:
        """What a node found wrong, if anything."""
        return self.check.problem if self.check and self.check.node else ""

    @property
    def blamed_field(self) -> str:
        """The field that the problem is about: the changed one that it names, or else the first that changed."""
        return min(self.changed, key=lambda name: name not in self.problem, default="source")
