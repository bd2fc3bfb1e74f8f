"""Places the replicas that must always run. They never give way, and those that follow demand give way to them."""

from collections import defaultdict
from dataclasses import dataclass

from engine.types import MemoryNeeds
from workers.node.placement.builder import PlanBuilder, fair_size
from workers.node.placement.facts import Share
from workers.node.placement.ledger import Account, Offer
from workers.node.placement.turns import Tenant, Tenants
from workers.node.placement.wants import OUTDATED, Want


@dataclass(frozen=True)
class _Claim:
    """A pinned replica's first share of a device, until all that start with it have theirs."""

    want: Want
    needs: MemoryNeeds
    number: int
    size: int


def place_pinned(builder: PlanBuilder, wants: list[Want]) -> None:
    """Gives each replica a modest share first, and then has those that start together divide the rest."""
    claims: defaultdict[Account, list[_Claim]] = defaultdict(list)
    for want in wants:
        if offer := _choose_for_pinned(builder, want, claims):
            account, needs = offer
            if want.old:
                _succeed(builder, want, want.old, offer)
            claim = _Claim(want, needs, builder.take_slot(want, account), needs.first_share(account.room))
            builder.ledger.book(account, pinned=claim.size)
            claims[account].append(claim)
        else:
            builder.unmet[want.model.id].append(want)
    tenants = Tenants(builder.tenants.values(), builder.now, callers_wait=True)
    for account, together in claims.items():
        _settle(builder, account, together)
        for tenant in tenants.on(account) if account.spare < 0 else ():
            if account.spare < 0:
                builder.retire(tenant.share, f"{together[0].want.model.name[:100]} needs its room")


def _own_bytes(builder: PlanBuilder, want: Want, account: Account) -> int:
    """Returns what a pinned replica would inherit on a device from the one that it replaces."""
    return want.old.size if want.old and builder.ledger.account_of(want.old) is account else 0


def _choose_for_pinned(builder: PlanBuilder, want: Want, claims: dict[Account, list[_Claim]]) -> Offer | None:
    def drawbacks(offer: Offer) -> tuple[bool, bool, tuple[int, int], bool, int, int]:
        account, needs = offer
        room = account.room + _own_bytes(builder, want, account)
        left = room - sum(claim.needs.whole_bytes - claim.size for claim in claims.get(account, ()))
        must_wait = account.free < fair_size(needs, room)
        twins = builder.twins(want, account)
        return not account.device.gpu, left < needs.whole_bytes, twins, must_wait, -left, account.order

    possible = [
        offer
        for offer in builder.offers(want)
        if offer.needs.least_bytes <= offer.account.room + _own_bytes(builder, want, offer.account)
    ]
    best = min(possible, key=drawbacks, default=None)
    return None if best is None or builder.awaits_a_gpu(want, best.account) else best


def _succeed(builder: PlanBuilder, want: Want, old: Share, offer: Offer) -> None:
    """Leaves a pinned replica serving while its successor loads, if there is room for both, or else retires it."""
    (account, needs), own = offer, builder.ledger.account_of(old)
    room = account.room + _own_bytes(builder, want, account)
    # On a GPU the cache beyond one context is most of a share, and isn't given up for good to spare one pause.
    size = needs.full_share(room) if account.device.gpu else fair_size(needs, room)
    if own and old.serves and (own is not account or size <= account.free):
        builder.ledger.book(own, pinned=-old.size, evictable=old.size)
        builder.tenants[old] = Tenant.of(old, want.model, own, is_extra=False)
    else:
        builder.retire(old, OUTDATED)


def _settle(builder: PlanBuilder, account: Account, claims: list[_Claim]) -> None:
    """Raises each claim on a device to its full share. Only the need for a whole context evicts anything."""
    twins: dict[int, int] = {}
    for index, claim in enumerate(claims):
        want, needs, room = claim.want, claim.needs, account.room + claim.size
        rivals = [lack for later in claims[index + 1 :] if (lack := later.needs.whole_bytes - later.size) > 0]
        earlier = min(_own_bytes(builder, want, account), needs.whole_bytes + needs.extra_bytes)
        size = min(twins.get(want.model.id) or max(needs.full_share(room, rivals), earlier), room)
        size = max(min(size, max(needs.whole_bytes, room - account.evictable - sum(rivals))), claim.size)
        builder.ledger.book(account, pinned=size - claim.size)
        twins[want.model.id] = size
        builder.start(want, account, claim.number, size)
