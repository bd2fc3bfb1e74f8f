"""Places the replicas that follow demand, in the memory that pinned ones leave and if need be in turns."""

from math import inf

from workers.node.placement.accounts import Account, Offer
from workers.node.placement.builder import PlanBuilder, fair_size
from workers.node.placement.turns import Tenants, due_at, place_in_line
from workers.node.placement.wants import OUTDATED, Want

EXTRA_CACHE_PARTS = 4  # a replica that follows demand takes at most one part in so many beyond its need


def place_on_demand(builder: PlanBuilder, wants: list[Want]) -> None:
    """Places each replica that it can, in the order of the line, and notes why the others wait."""
    callers_wait = any(want.model.requests and not want.is_extra for want in wants)
    tenants = Tenants(builder.tenants.values(), builder.now, callers_wait=callers_wait)
    batches = sum(not (want.model.requests or want.is_extra) for want in wants)

    def position(want: Want) -> tuple[bool, float]:
        return want.is_extra, -inf if want.old else place_in_line(want.model, builder.now, batches)

    for want in sorted(wants, key=position):
        waits = want.model.id in builder.reasons or want.model.id in builder.unmet
        if not (want.is_extra and waits) and not (want.old and want.old.id in builder.plan.retire):
            _place_in_turn(builder, want, tenants)


def _place_in_turn(builder: PlanBuilder, want: Want, tenants: Tenants) -> None:
    """Places a replica that follows demand: in spare memory, or else in that of replicas whose turn is over.

    It takes only the best kind of place that it could ever have, so that it is the same model at every load.
    """
    offers = [offer for offer in builder.offers(want) if offer.needs.least_bytes <= offer.place.room]
    if not offers or builder.awaits_a_gpu(want, max(offers, key=_grade).place):
        builder.unmet[want.model.id].append(want)
        return
    grade = max(map(_grade, offers))
    offers = [offer for offer in offers if _grade(offer) == grade]
    if (old := want.old) and not (old.serves and any(_size(one) <= one.place.free for one in offers)):
        if tenant := builder.tenants.get(old):
            tenants.remove(tenant)
        builder.retire(old, OUTDATED)

    def drawbacks(offer: Offer) -> tuple[bool, tuple[int, int], int, int]:
        place = offer.place
        return place.free < _size(offer), builder.twins(want, place), -place.free, place.order

    spare = [offer for offer in offers if _size(offer) <= offer.place.spare]
    if offer := min(spare, key=drawbacks) if spare else _evict_for(builder, want, grade, tenants):
        place, needs, size = *offer, _size(offer)
        if size:  # it takes more cache only from what would hold no further model of its size
            available = place.free if place.free >= size else place.spare
            most = min(size + size // EXTRA_CACHE_PARTS, needs.full_share(place.room))
            size = max(size, min(most, available // (available // size)))
        builder.ledger.book(place.accounts, evictable=size)
        builder.start(want, place, builder.take_slot(want, place), size)


def _evict_for(builder: PlanBuilder, want: Want, grade: tuple[bool, float], tenants: Tenants) -> Offer | None:
    """Makes room for a replica, or keeps the memory that will soonest be had from those that are behind it."""
    model = want.model

    def size_on(account: Account) -> int | None:
        needs = builder.ledger.needs(model, account) if bool(account.device.gpu) == grade[0] else None
        if needs is None or needs.least_bytes > account.room or _grade(offer := Offer(account, needs)) < grade:
            return None
        return int(min(_size(offer), grade[1]))  # one of a split model's GPUs may be better than the others

    is_due = not want.is_extra and (want.old is not None or due_at(model, builder.now) <= builder.now)
    if not (soonest := tenants.find(model, builder.ledger, size_on, is_due=is_due)):
        builder.reasons[model.id] = _waiting_reason(want, is_due=is_due)
        return None
    place, found = soonest
    offer = Offer(place, place.node.sizings[model.id].needs[place.device.kind])
    for tenant in found:
        tenants.remove(tenant)
    if is_due and (busy := [tenant for tenant in found if tenants.gives_way_at(tenant) > builder.now]):
        for account in place.accounts:
            coming = sum(one.share.size for one in found if account in one.accounts)
            builder.ledger.book([account], promised=max(_size(offer) - coming, 0))
        names = ", ".join(sorted({tenant.model.name for tenant in busy}))
        builder.reasons[model.id] = f"It is next on {place.node.name}, when the turn of {names} is over."
        return None
    for tenant in found:
        builder.retire(tenant.share, f"{model.name[:100]} needs its room")
    return offer


def _size(offer: Offer) -> int:
    return fair_size(offer.needs, offer.place.room)


def _grade(offer: Offer) -> tuple[bool, float]:
    """Ranks the kinds of place: a GPU before the RAM, and then by how much of its context a model would get."""
    size = _size(offer)
    return bool(offer.place.device.gpu), inf if size == offer.needs.whole_bytes else size


def _waiting_reason(want: Want, *, is_due: bool) -> str:
    if want.is_extra:
        return "It could use another replica, and no memory is free for one."
    if is_due:
        return "It is in line for memory, behind models that have waited longer."
    return "Its batch rows wait for memory, which models with work are using."
