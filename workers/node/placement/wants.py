"""Works out, for one model, which of its replicas should go and which it lacks. It doesn't look at memory.

An outdated replica that serves is left until its successor does, and only a few are replaced at a time.
"""

from dataclasses import dataclass, field
from math import ceil

from workers.node.placement.facts import ModelFacts, NodeFacts, Share
from workers.node.placement.ledger import Ledger, current_sizing

GROW_SECONDS = 3  # for which a queue must be too long before another replica is started for it
ROLL_PARTS = 4  # once a change has loaded somewhere, one part in so many of the replicas is replaced at a time
OUTDATED = "its settings have changed"


@dataclass(frozen=True, kw_only=True)
class Want:
    """A replica that a model lacks."""

    model: ModelFacts
    node: NodeFacts | None = None  # None is any
    number: int | None = None  # None is the lowest that is free on its node
    old: Share | None = None  # the outdated one that it is to replace
    is_pinned: bool = True  # it never gives way, and others give way to it at once
    is_extra: bool = False  # its model can answer without it

    @property
    def reload(self) -> bool:
        return self.old is not None and (self.old.serves or self.old.reload)


@dataclass(kw_only=True)
class Review:
    """One model's shares, sorted by what is to become of them, and what it lacks."""

    model: ModelFacts
    pinned: list[Share] = field(default_factory=list)
    evictable: list[Share] = field(default_factory=list)  # the one that it needs most comes first
    retire: dict[Share, str] = field(default_factory=dict)
    wants: list[Want] = field(default_factory=list)
    is_proven: bool = False  # a replica serves with its present settings
    is_short: bool = False  # of replicas, for the work that it has
    has_surplus: bool = False


def review(model: ModelFacts, shares: list[Share], ledger: Ledger, now: float) -> Review:
    """Compares a model's shares with what it should have."""
    result = Review(model=model)
    staying = [share for share in shares if not share.is_retiring]
    result.is_proven = any(share.serves and not share.is_outdated for share in staying)
    current, covered = _follow_successors(staying, result)
    misplaced = [share for share in current if _is_misplaced(model, share, ledger)]
    current = sorted(set(current).difference(misplaced), key=_most_needed)
    replacing = sum(share.is_retiring or (share.reload and not share.serves) for share in shares) + len(result.retire)
    if model.per_node:
        _review_each_node(result, current, ledger)
    else:
        _review_total(result, current, now)
    _replace_outdated(result, ledger, replacing)
    kept = [*result.pinned, *result.evictable]
    is_coming = bool(kept) or any(_may_be_met(want, ledger) for want in result.wants if misplaced)
    for share in misplaced:  # it serves until another does
        if share.serves and is_coming and not any(other.serves for other in kept):
            covered.append(share)
        else:
            result.retire[share] = "it has fewer replicas now, or other labels"
    result.evictable += covered
    return result


def _follow_successors(shares: list[Share], result: Review) -> tuple[list[Share], list[Share]]:
    """Retires what a reload has made needless. Returns the shares that count, and those whose successor is loading."""
    by_id, covered = {share.id: share for share in shares}, []
    for share in shares:
        if (old := by_id.get(share.replaces or 0)) is None:
            continue
        if share.serves or not old.serves:
            result.retire[old] = OUTDATED
        elif share.is_outdated or not old.is_outdated:  # the change has been changed, or reverted
            result.retire[share] = OUTDATED
        else:
            covered.append(old)
    covered = [share for share in covered if share not in result.retire]
    return [share for share in shares if share not in result.retire and share not in covered], covered


def _is_misplaced(model: ModelFacts, share: Share, ledger: Ledger) -> bool:
    return not model.labels <= ledger.nodes[share.node].labels or 0 < model.per_node <= share.number


def _most_needed(share: Share) -> tuple[bool, bool, int]:
    return not share.serves, share.is_outdated, share.id


def _may_be_met(want: Want, ledger: Ledger) -> bool:
    """Tells whether some node could take a want, or has yet to say."""
    offers = ledger.offers_of(want.model, want.node) if want.node else ledger.best_offers(want.model, set())
    return any(needs.least_bytes <= place.room for place, needs in offers) or ledger.is_being_sized(want.model)


def _review_each_node(result: Review, shares: list[Share], ledger: Ledger) -> None:
    """Keeps one share for each node and number, and wants those that are missing."""
    model, slots = result.model, set()
    for share in shares:
        if (share.node, share.number) in slots:
            result.retire[share] = "another replica has taken its place"
        else:
            slots.add((share.node, share.number))
            result.pinned.append(share)
    result.wants = [
        Want(model=model, node=node, number=number)
        for number in range(model.per_node)
        for node in ledger.matching(model).values()
        if (node.name, number) not in slots
    ]


def _review_total(result: Review, shares: list[Share], now: float) -> None:
    """Keeps between the least and the most shares, and within those as many as the model's work calls for."""
    model, status = result.model, result.model.status
    slots = max((share.slots for share in shares if share.serves), default=0)
    called_for = ceil(model.work / slots) if slots else int(model.work > 0)
    needed = min(max(called_for, model.least, model.has_failed), model.most)
    keep, why = model.most, "it has fewer replicas now"
    if needed == 0 and all(_is_idle(share, model.idle_seconds) for share in shares):
        keep, why = 0, f"it has been idle for {model.idle_seconds:g} s"
    elif len(shares) > max(needed, 1):
        result.has_surplus = True
        if status.surplus_since is not None and now - status.surplus_since >= model.idle_seconds:
            keep, why = max(needed, 1), "its queue no longer needs so many replicas"
    result.retire |= dict.fromkeys(shares[keep:], why)
    shares = shares[:keep]
    result.pinned, result.evictable = shares[: model.least], shares[model.least :]
    result.is_short = len(shares) < needed
    may_grow = status.short_since is not None and now - status.short_since >= GROW_SECONDS
    for index in range(len(shares), needed if may_grow else min(needed, max(model.least, 1))):
        result.wants.append(Want(model=model, is_pinned=index < model.least, is_extra=index > 0 or not model.work))


def _is_idle(share: Share, seconds: float) -> bool:
    """Tells whether a share with no work has had none for so long. One that is loading is left to finish."""
    return share.heard_at - share.used_at >= seconds if share.serves else not share.is_live


def _replace_outdated(result: Review, ledger: Ledger, replacing: int) -> None:
    """Wants successors for all outdated shares that don't serve, and for those whose turn it is among the rest."""
    model, kept = result.model, [*result.pinned, *result.evictable]
    serving = []
    for share in sorted((share for share in kept if share.is_outdated), key=lambda one: (one.node, one.number)):
        if not (node := ledger.nodes[share.node]).is_up:
            continue
        place = (node, share.number) if model.per_node else (None, None)
        want = Want(model=model, node=place[0], number=place[1], old=share, is_pinned=share in result.pinned)
        if not share.serves:
            result.wants.append(want)
        elif want.node is None or current_sizing(model, node):
            serving.append(want)
    # Those that are sure to be refused need no turn, and an untested change goes no further than their refusal.
    hopeless = [want for want in serving if want.node and not _could_ever_fit(want.node, model, ledger)]
    at_once = max(len(kept) // ROLL_PARTS, 1) if result.is_proven else 0 if hopeless else 1
    result.wants += hopeless + [want for want in serving if want not in hopeless][: max(at_once - replacing, 0)]


def _could_ever_fit(node: NodeFacts, model: ModelFacts, ledger: Ledger) -> bool:
    for place, needs in ledger.offers_of(model, node):
        large = sum(needs.least_bytes <= one.device.usable_bytes for one in ledger.alike(place.accounts[0]))
        if large >= len(place.accounts):
            return True
    return False
