"""Places the replicas that must always run. They never give way, and those that follow demand give way to them."""

from collections import defaultdict
from dataclasses import dataclass

from engine.types import MemoryNeeds
from workers.node.placement.accounts import Account, Offer, Place
from workers.node.placement.builder import PlanBuilder, fair_size
from workers.node.placement.facts import Share
from workers.node.placement.turns import Tenant, Tenants
from workers.node.placement.wants import OUTDATED, Want


@dataclass(frozen=True, eq=False)
class _Claim:
    """A pinned replica's first share of a place, until all that start with it have theirs."""

    want: Want
    place: Place
    needs: MemoryNeeds
    number: int
    size: int


Claims = defaultdict[Account, list[_Claim]]  # that have yet to be settled


def place_pinned(builder: PlanBuilder, wants: list[Want]) -> None:
    """Gives each replica a modest share first, and then has those that start together divide the rest."""
    claims, made = Claims(list), []
    for want in wants:
        if offer := _choose_for_pinned(builder, want, claims):
            place, needs = offer
            if want.old:
                _succeed(builder, want, want.old, offer)
            made.append(
                claim := _Claim(want, place, needs, builder.take_slot(want, place), needs.first_share(place.room))
            )
            builder.ledger.book(place.accounts, pinned=claim.size)
            for account in place.accounts:
                claims[account].append(claim)
        else:
            builder.unmet[want.model.id].append(want)
    names = {account: together[0].want.model.name[:100] for account, together in claims.items()}
    twins: dict[tuple[Account, int], int] = {}
    for claim in made:
        _settle(builder, claim, claims, twins)
    tenants = Tenants(builder.tenants.values(), builder.now, callers_wait=True)
    for account, name in names.items():
        for tenant in tenants.on(account) if account.spare < 0 else ():
            if account.spare < 0:
                builder.retire(tenant.share, f"{name} needs its room")


def _own_bytes(builder: PlanBuilder, want: Want, account: Account) -> int:
    """Returns what a pinned replica would inherit on a device from the one that it replaces."""
    return want.old.size if want.old and account in builder.ledger.accounts_of(want.old) else 0


def _rooms(builder: PlanBuilder, want: Want, place: Place) -> dict[Account, int]:
    return {account: account.room + _own_bytes(builder, want, account) for account in place.accounts}


def _choose_for_pinned(builder: PlanBuilder, want: Want, claims: Claims) -> Offer | None:
    def lacking(account: Account) -> int:
        return sum(claim.needs.whole_bytes - claim.size for claim in claims.get(account, ()))

    def drawbacks(offer: Offer) -> tuple[bool, bool, tuple[int, int], bool, int, int]:
        place, needs = offer
        rooms = _rooms(builder, want, place)
        left = min(room - lacking(account) for account, room in rooms.items())
        must_wait = place.free < fair_size(needs, min(rooms.values()))
        return not place.device.gpu, left < needs.whole_bytes, builder.twins(want, place), must_wait, -left, place.order

    offers = builder.offers(want)
    possible = [
        offer for offer in offers if offer.needs.least_bytes <= min(_rooms(builder, want, offer.place).values())
    ]
    best = min(possible, key=drawbacks, default=None)
    return None if best is None or builder.awaits_a_gpu(want, best.place) else best


def _succeed(builder: PlanBuilder, want: Want, old: Share, offer: Offer) -> None:
    """Leaves a pinned replica serving while its successor loads, if there is room for both, or else retires it."""
    (place, needs), own = offer, builder.ledger.accounts_of(old)
    room = min(_rooms(builder, want, place).values())
    # On a GPU the cache beyond one context is most of a share, and isn't given up for good to spare one pause.
    size = needs.full_share(room) if place.device.gpu else fair_size(needs, room)
    if own and old.serves and all(size <= account.free for account in own if account in place.accounts):
        builder.ledger.book(own, pinned=-old.size, evictable=old.size)
        builder.tenants[old] = Tenant.of(old, want.model, own, is_extra=False)
    else:
        builder.retire(old, OUTDATED)


def _settle(builder: PlanBuilder, claim: _Claim, claims: Claims, twins: dict[tuple[Account, int], int]) -> None:
    """Raises a claim to its full share, which is the least that any of its devices allows.

    Only the need for a whole context evicts anything. `twins` has each model's last share of a device.
    """
    want, needs = claim.want, claim.needs

    def allowed(account: Account) -> int:
        room = account.room + claim.size
        rivals = [lack for later in claims[account] if (lack := later.needs.whole_bytes - later.size) > 0]
        earlier = min(_own_bytes(builder, want, account), needs.whole_bytes + needs.extra_bytes)
        size = min(twins.get((account, want.model.id)) or max(needs.full_share(room, rivals), earlier), room)
        return max(min(size, max(needs.whole_bytes, room - account.evictable - sum(rivals))), claim.size)

    for account in (accounts := claim.place.accounts):
        claims[account].remove(claim)
    size = min(map(allowed, accounts))
    builder.ledger.book(accounts, pinned=size - claim.size)
    twins |= {(account, want.model.id): size for account in accounts}
    builder.start(want, claim.place, claim.number, size)
