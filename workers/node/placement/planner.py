"""The planner: a pure function from models, nodes and the present placements to the changes that they need.

Replicas that must always run are placed first, and the others give way to them. Those that follow demand then take what
is left, in turns. The same facts always give the same plan, so any node can make it.
"""

from collections import defaultdict
from collections.abc import Sequence

from workers.node.placement.builder import PlanBuilder
from workers.node.placement.facts import ModelFacts, NodeFacts, Plan, Refusal, Share, Status
from workers.node.placement.ledger import current_sizing
from workers.node.placement.on_demand import place_on_demand
from workers.node.placement.pinned import place_pinned
from workers.node.placement.wants import OUTDATED, Review, Want, review

NODES_NAMED = 3  # in a reason
SIZING = "The nodes are working out how much memory it needs."


def plan(models: Sequence[ModelFacts], nodes: Sequence[NodeFacts], shares: Sequence[Share], now: float) -> Plan:
    """Returns what to start and what to retire. `models` are the enabled ones, and `shares` all placements."""
    builder = PlanBuilder(nodes, now)
    by_model = _sort_shares(builder, shares)
    ordered = sorted(models, key=lambda model: model.id)
    reviews = [review(model, by_model.pop(model.id, []), builder.ledger, now) for model in ordered]
    for share in (share for rest in by_model.values() for share in rest if not share.is_retiring):
        builder.let_go(share, "it was stopped")
    for one in reviews:
        builder.book(one)
    wants = [want for one in reviews for want in one.wants]
    place_pinned(builder, sorted((want for want in wants if want.is_pinned), key=lambda want: want.old is None))
    place_on_demand(builder, [want for want in wants if not want.is_pinned])
    started = {share.model for share in builder.plan.start}
    for one in reviews:
        builder.plan.statuses[one.model.id] = _status(builder, one, was_started=one.model.id in started)
    return builder.plan


def _sort_shares(builder: PlanBuilder, shares: Sequence[Share]) -> dict[int, list[Share]]:
    """Returns the shares by model, less those of nodes that are gone, and notes the memory that is coming free."""
    by_model: defaultdict[int, list[Share]] = defaultdict(list)
    for share in sorted(shares, key=lambda share: share.id):
        node = builder.ledger.nodes.get(share.node)
        if node is None or not (node.is_up or share.is_live):
            builder.plan.drop.append(share.id)
        else:
            by_model[share.model].append(share)
            for account in builder.ledger.accounts_of(share) if share.is_retiring else ():
                account.leaving += share.size
    return by_model


def _status(builder: PlanBuilder, one: Review, *, was_started: bool) -> Status:
    """Returns a model's status, and refuses what it can't have."""
    model, before, now = one.model, one.model.status, builder.now
    is_placed, unmet = bool(builder.slots[model.id]), builder.unmet[model.id]
    if not (is_placed or one.wants or model.per_node):  # it is unloaded, and operators should know if it can't load
        offers = builder.ledger.best_offers(model, set())
        if not any(needs.least_bytes <= place.room for place, needs in offers):
            unmet = [Want(model=model, is_pinned=False)]
    reason, is_blocked = builder.reasons.get(model.id, ""), False
    if not builder.ledger.matching(model):
        labels = ", ".join(sorted(model.labels))
        reason, is_blocked = f"No node that is up has the labels {labels}." if labels else "No node is up.", True
    elif unmet and builder.ledger.is_being_sized(model):
        builder.plan.undecided.add(model.id)
        reason = SIZING
    elif unmet:
        reason, is_blocked = _refuse(builder, one, unmet), True
    had_its_turn = was_started or (bool(one.evictable) and not is_placed)  # it goes to the back of the line
    return Status(
        reason=reason,
        is_blocked=is_blocked and not builder.slots[model.id],
        short_since=_since(before.short_since, now) if one.is_short and not had_its_turn else None,
        surplus_since=_since(before.surplus_since, now) if one.has_surplus else None,
    )


def _refuse(builder: PlanBuilder, one: Review, unmet: list[Want]) -> str:
    """Returns why these replicas can't be had. They count as failed unless the model runs on another node."""
    model, errors = one.model, {}
    for want in unmet:
        if want.old and (one.is_proven or not want.old.serves):  # no revert is coming that would bring it back
            builder.retire(want.old, OUTDATED)
    hosts = {node for node, _ in builder.slots[model.id]}
    for want in unmet if model.per_node else unmet[:1]:
        node = want.node or _nearest_miss(builder, want)
        is_booked = want.old and want.is_pinned and want.old.id not in builder.plan.retire
        error = errors[node.name] = builder.ledger.misfit(model, node, want.old if is_booked else None)
        if (want.reload and not one.is_proven) or hosts <= ({node.name} if want.node else set()):
            refusal = Refusal(model=model.id, node=node.name, number=want.number or 0, error=error, reload=want.reload)
            builder.plan.refusals.append(refusal)
    return " ".join(f"On {node}: {error}" for node, error in list(errors.items())[:NODES_NAMED])


def _nearest_miss(builder: PlanBuilder, want: Want) -> NodeFacts:
    """Returns the node whose reason tells an operator most: the one that lacks least memory, or else any."""
    offers = builder.ledger.best_offers(want.model, set())
    if best := min(offers, key=lambda offer: offer.needs.least_bytes - offer.place.room, default=None):
        return best.place.node
    nodes = [node for node in builder.ledger.matching(want.model).values() if current_sizing(want.model, node)]
    return max(nodes, key=lambda node: len(node.devices))


def _since(before: float | None, now: float) -> float:
    return now if before is None else before
