"""Reads the planner's facts from the database, and stores its plans.

One node plans for all: the first by name of those that are up. A plan that changes something is made again with the
nodes' rows locked, so two nodes that both think that they are first do no harm.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Count
from django.utils import timezone

from inference_site.batches.models import Batch
from inference_site.jobs.models import Request
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import REPORT_SECONDS, Node
from inference_site.registry.placements import Placement, PlacementStatus
from inference_site.registry.replicas import STUCK_AFTER
from workers.node.placement.facts import DeviceFacts, ModelFacts, NodeFacts, Plan, Refusal, Share, Status
from workers.node.placement.planner import plan

logger = logging.getLogger(__name__)

CALL_LASTS = timedelta(seconds=3)  # a call that waits for a model renews it
COUNTING_PARTS = 20  # at most one part in so many of the time goes into counting the rows of batches


@dataclass(frozen=True, kw_only=True)
class _Changes:
    """A plan, less what is stored already."""

    plan: Plan
    models: dict[int, ServedModel]
    statuses: dict[int, Status]
    refusals: list[Refusal]
    lapsed: list[int]  # replicas that stand for refusals which no longer hold

    @property
    def concern_nodes(self) -> bool:
        return bool(self.plan.start or self.plan.retire or self.plan.drop or self.refusals)


class StoredPlanner:
    """Keeps the placements in step with the models, the nodes and the work that is waiting."""

    def __init__(self, node: str) -> None:
        self.is_waiting = False  # whether a model lacks a replica that it may soon get
        self._node = node
        self._batch_rows: Counter[int] = Counter()
        self._next_count = 0.0
        self._not_before = 0.0

    def pause(self) -> None:
        """Stops planning for a while after a failure of the database, which has kept every node from reporting."""
        self._not_before = time.monotonic() + 2 * REPORT_SECONDS

    def replan(self) -> bool:
        """Plans, if that falls to this node. Returns whether any node has something new to do."""
        self.is_waiting = False
        first = Node.objects.up().values_list("name", flat=True).first()
        if first != self._node or time.monotonic() < self._not_before:
            return False
        changes = self._changes()
        if changes.concern_nodes or changes.statuses or changes.lapsed:
            with transaction.atomic():
                list(Node.objects.select_for_update().values_list("pk"))
                _store(changes := self._changes())
        self.is_waiting = any(one.short_since and not one.is_blocked for one in changes.plan.statuses.values())
        return changes.concern_nodes

    def _changes(self) -> _Changes:
        now, models = timezone.now(), ServedModel.objects.filter(enabled=True).in_bulk()
        statuses = PlacementStatus.objects.defer("info").in_bulk()
        replicas = list(Replica.objects.defer("log"))  # the newest first
        failed = [one for one in replicas if one.state == Replica.State.FAILED and one.model_id in models]
        failed = [one for one in failed if not one.is_outdated(models[one.model_id])]
        latest = {one.placement_id: one for one in reversed(replicas)}
        shares = [_share(row, latest.get(row.pk), models.get(row.model_id), now) for row in Placement.objects.all()]
        requests, batch_rows = self._work(models.values(), replicas)
        requests.update(pk for pk, one in statuses.items() if one.called_at and now - one.called_at < CALL_LASTS)
        has_failed = {one.model_id for one in failed if not one.refused}
        facts = [
            _model(model, statuses.get(pk), requests=requests[pk], batch_rows=batch_rows[pk], failed=pk in has_failed)
            for pk, model in models.items()
        ]
        made = plan(facts, list(map(_node, Node.objects.all())), shares, now.timestamp())
        known = {(one.model_id, one.node, one.number) for one in failed}
        refused = {(one.model, one.node, one.number) for one in made.refusals}
        decided = (one for one in failed if one.refused and one.model_id not in made.undecided)
        return _Changes(
            plan=made,
            models=models,
            statuses={one.id: made.statuses[one.id] for one in facts if made.statuses[one.id] != one.status},
            refusals=[one for one in made.refusals if (one.model, one.node, one.number) not in known],
            lapsed=[one.pk for one in decided if (one.model_id, one.node, one.number) not in refused],
        )

    def _work(self, models: Iterable[ServedModel], replicas: list[Replica]) -> tuple[Counter[int], Counter[int]]:
        """Counts each model's single requests and batch rows, but for those that a draining replica will finish."""
        if all(model.is_on_every_node for model in models):
            return Counter(), Counter()
        # Read in the order in which they move, so that none is missed.
        requests = Counter(dict(Request.objects.single().queued().values_list("model").annotate(Count("status"))))
        if (began := time.monotonic()) >= self._next_count:
            queued = Request.objects.queued().filter(batch__in=Batch.objects.in_progress())
            self._batch_rows = Counter(dict(queued.values_list("model").annotate(Count("status"))))
            self._next_count = began + COUNTING_PARTS * (time.monotonic() - began)
        batch_rows, ready = self._batch_rows.copy(), {one.pk for one in replicas if one.state == Replica.State.READY}
        running = Request.objects.running().values_list("model", "replica", "batch").annotate(Count("status"))
        for model_id, replica_id, batch_id, count in running:
            if replica_id in ready:
                (batch_rows if batch_id else requests)[model_id] += count
        return requests, batch_rows


def _model(
    model: ServedModel, status: PlacementStatus | None, *, requests: int, batch_rows: int, failed: bool
) -> ModelFacts:
    return ModelFacts(
        id=model.pk,
        name=model.name,
        sizing_key=model.sizing_key,
        saved=model.updated_at.isoformat(),
        labels=frozenset(model.node_labels),
        ranks=model.tensor_parallel_size,  # type: ignore[attr-defined]  # an engine setting
        per_node=model.replica_count if model.is_on_every_node else 0,
        least=model.least_replicas,
        most=model.most_replicas,
        idle_seconds=model.idle_seconds,
        requests=requests,
        batch_rows=batch_rows,
        has_failed=failed,
        status=Status(**{name: getattr(status, name) for name in Status.__slots__}) if status else Status(),
    )


def _node(node: Node) -> NodeFacts:
    devices = [
        DeviceFacts(gpu=one.uuid, name=one.device, kind=one.kind, usable_bytes=one.usable_bytes)
        for one in node.memories
    ]
    labels, sizings = frozenset(node.labels or ()), node.sizings or {}
    return NodeFacts(name=node.name, labels=labels, devices=devices, sizings=sizings, is_up=node.is_up)


def _share(row: Placement, last: Replica | None, model: ServedModel | None, now: datetime) -> Share:
    """Describes a placement. `last` is the newest replica that it has had."""
    live = last if last and last.state not in Replica.ENDED else None
    ready = live if live and live.state == Replica.State.READY else None
    ready_at = ready.ready_at if ready else None
    return Share(
        id=row.pk,
        model=row.model_id,
        node=row.node,
        number=row.number,
        gpu=row.gpu,
        size=row.share_bytes,
        replaces=row.replaces,
        reload=row.reload,
        is_retiring=bool(row.retiring),
        is_outdated=model is None or row.version != model.version or bool(live and live.is_outdated(model)),
        is_live=live is not None,
        is_stuck=last is not None and ready is None and last.crashes >= STUCK_AFTER,
        ready_at=ready_at.timestamp() if ready_at else None,
        load_seconds=(ready_at - ready.started_at).total_seconds() if ready and ready_at else 0,
        slots=ready.info.max_num_seqs if ready else 0,
        used_at=(last.used_at or last.ready_at or last.started_at if last else now).timestamp(),
        heard_at=(last.heartbeat_at if last else now).timestamp(),
    )


def _store(changes: _Changes) -> None:
    made, models = changes.plan, changes.models
    Placement.objects.filter(pk__in=made.drop).delete()
    for pk, why in made.retire.items():
        Placement.objects.filter(pk=pk).update(retiring=why)
    Placement.objects.bulk_create(
        Placement(
            model_id=share.model,
            node=share.node,
            number=share.number,
            gpu=share.gpu,
            share_bytes=share.size,
            version=models[share.model].version,
            replaces=share.replaces,
            reload=share.reload,
        )
        for share in made.start
    )
    Replica.objects.filter(pk__in=changes.lapsed).delete()
    for one in changes.refusals:
        Replica.refuse(models[one.model], one.node, one.number, one.error, reload=one.reload)
        logger.error("%s can't be loaded: %s", models[one.model].name, one.error)
    for pk, status in changes.statuses.items():
        PlacementStatus.record(pk, **asdict(status))
