"""`Node`, a machine's report of itself, and `Check`, which asks a node whether it can serve a model."""

import re
from datetime import timedelta
from typing import Any

from django.db import models
from django.utils import timezone
from msgspec import Struct

from engine.types import EngineConfig, LoraAdapter
from inference_site.fields import JSONText
from inference_site.registry.adapters import AdapterSource
from inference_site.registry.sizings import Sizing

REPORT_SECONDS = 2
REPORT_TIMEOUT = timedelta(seconds=10)
FIRST_REPORT = timedelta(seconds=5)  # how long a check waits for a node that is just starting
CHECK_SECONDS = 120  # how long a node may work on one check
CHECK_LIFE = timedelta(seconds=2 * CHECK_SECONDS)  # how long the asker waits
MAX_CHECKS = 20  # waiting for a node
MAX_LABELS = 32
LABEL = re.compile(r"[\w.:/=@+-]{1,100}")
UNMEASURED = "unmeasured"  # in place of the UUID of a GPU that reports no memory
NO_NODE = "No node is running to check it. Start one with the command serve or worker."


def check_labels(labels: Any) -> list[str]:
    """Returns a node's or a model's labels without repeats. Raises `ValueError` unless they are well formed."""
    if not isinstance(labels, list) or len(labels) > MAX_LABELS:
        raise ValueError(f'Labels must be a list of at most {MAX_LABELS}, such as ["gpu", "zone=a"].')
    for label in labels:
        if not (isinstance(label, str) and LABEL.fullmatch(label)):
            raise ValueError(f"A label is 1 to 100 letters, digits and _ . : / = @ + -, and not {str(label)[:120]!r}.")
    return list(dict.fromkeys(labels))


class Memory(Struct, frozen=True):
    """The memory of one device of a node."""

    device: str  # "RAM", or as in "GPU 0"
    total_bytes: int
    free_bytes: int
    uuid: str = ""
    usable_bytes: int = 0  # by the node's replicas together: what they hold, and what no other program does

    @property
    def kind(self) -> str:
        """What it has in common with the devices of which a model needs the same."""
        return f"GPU of {self.total_bytes}" if self.uuid else "RAM"

    @property
    def used_bytes(self) -> int:
        return self.total_bytes - self.free_bytes


class Findings(Struct, frozen=True, kw_only=True):
    """What a check learned of a model: what it is, and the memory that it would need."""

    family: str
    weight_format: str = ""
    draft: str = ""  # its draft model's family and format, if it has one
    task: str = "generate"
    route: str
    media_limits: dict[str, int]
    unused_towers: str = ""  # a notice, if the checkpoint has vision or audio towers that aren't run
    context: int
    has_chat_template: bool
    weight_bytes: int
    cache_bytes: int  # for one whole context
    total_bytes: int
    room: Memory  # the device on which it would run
    shortened: str = ""  # how its default context or sequences would be lowered to fit there
    misfit: str = ""  # why it can't start there


class NodeQuerySet(models.QuerySet["Node"]):
    def up(self) -> "NodeQuerySet":
        """Returns the nodes that have reported recently."""
        return self.filter(heard_at__gte=timezone.now() - REPORT_TIMEOUT)


class Node(models.Model):
    """A machine that runs replicas, as it last reported itself."""

    name = models.CharField(max_length=300, unique=True)
    cores = models.IntegerField()
    memories = JSONText(list[Memory])
    labels = JSONText(list[str])
    sizings = JSONText(dict[int, Sizing])  # by model, for those whose labels it has
    heard_at = models.DateTimeField()

    objects = NodeQuerySet.as_manager()

    class Meta:
        ordering = ["name"]
        default_permissions = ()

    @property
    def is_up(self) -> bool:
        return self.heard_at >= timezone.now() - REPORT_TIMEOUT


class Check(models.Model):
    """Asks whether a model can be served. A node answers, since it has the folders, the hub's token and the memory."""

    config = JSONText(EngineConfig)
    only_on = models.CharField(max_length=300, blank=True)  # the node that is to answer; empty is any
    with_weights = models.BooleanField(default=False)  # whether a folder's weights must be whole too
    node = models.CharField(max_length=300, blank=True)
    findings = JSONText(Findings)
    adapter = JSONText(AdapterSource)  # if it is this adapter of the model that is to be checked
    found_adapter = JSONText(LoraAdapter)
    problem = models.TextField(blank=True)
    asked_at = models.DateTimeField(default=timezone.now)

    class Meta:
        default_permissions = ()

    @property
    def done(self) -> bool:
        return bool(self.findings or self.found_adapter or self.problem)

    @classmethod
    def ask(
        cls,
        config: EngineConfig,
        only_on: str = "",
        *,
        with_weights: bool = False,
        adapter: AdapterSource | None = None,
    ) -> "Check":
        """Queues a check. If too many are waiting, returns an unsaved one whose problem says so."""
        cls.objects.filter(asked_at__lt=timezone.now() - 2 * CHECK_LIFE).delete()
        if cls.objects.filter(node="", problem="").count() >= MAX_CHECKS:
            return cls(problem=f"{MAX_CHECKS} checks are waiting already. Try again shortly.")
        return cls.objects.create(config=config, only_on=only_on, with_weights=with_weights, adapter=adapter)

    @classmethod
    def claim(cls, node: str) -> "Check | None":
        """Takes the oldest waiting check that this node may answer. Returns None if there is none to take."""
        waiting = cls.objects.filter(node="", problem="", only_on__in=["", node])
        check = waiting.order_by("pk").first()
        return check if check and waiting.filter(pk=check.pk).update(node=node) else None

    def answer(self, findings: Findings | None, problem: str) -> None:
        Check.objects.filter(pk=self.pk).update(findings=findings, problem=problem.replace("\0", ""))

    def answer_adapter(self, found: LoraAdapter) -> None:
        Check.objects.filter(pk=self.pk).update(found_adapter=found)

    def poll(self) -> "Check":
        """Reloads the check and returns it. One that can't expect an answer is given a problem that says so."""
        if not self.done:
            self.refresh_from_db()
        waited = timezone.now() - self.asked_at
        if not self.done and (waited > CHECK_LIFE or (waited > FIRST_REPORT and not Node.objects.up().exists())):
            self.problem = "No node answered in time. Try again." if waited > CHECK_LIFE else NO_NODE
            self.answer(None, self.problem)
        return self
