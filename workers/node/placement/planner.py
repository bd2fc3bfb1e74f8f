"""The planner: a pure function from models, nodes and the present placements to the changes that they need.

Replicas that must always run are placed first, and the others give way to them. Those that follow demand then take what
is left, in turns. The same facts always give the same plan, so any node can make it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from engine.types import MemoryNeeds
from workers.node.placement.facts import ModelFacts, NodeFacts, Plan, Refusal, Share, Status
from workers.node.placement.ledger import Account, Ledger, Offer, current_sizing
from workers.node.placement.turns import Tenant, Tenants, due_at, place_in_line
from workers.node.placement.wants import OUTDATED, Review, Want, review

EXTRA_CACHE_PARTS = 4  # a replica that follows demand takes at most one part in so many beyond its need
NODES_NAMED = 3  # in a reason
SIZING = "The nodes are working out how much memory it needs."


def plan(models: Sequence[ModelFacts], nodes: Sequence[NodeFacts], shares: Sequence[Share], now: float) -> Plan:
    """Returns what to start and what to retire. `models` are the enabled ones, and `shares` all placements."""
    return _Planner(models, nodes, shares, now).run()


@dataclass(frozen=True)
class _Claim:
    """A pinned replica's first share of a device, until all that start with it have theirs."""

    want: Want
    needs: MemoryNeeds
    number: int
    size: int


class _Planner:
    """The state of one plan while it is being made."""

    def __init__(
        self, models: Sequence[ModelFacts], nodes: Sequence[NodeFacts], shares: Sequence[Share], now: float
    ) -> None:
        self._now, self._ledger, self._plan = now, Ledger(nodes), Plan()
        self._slots: defaultdict[int, list[tuple[str, int]]] = defaultdict(list)  # each model's nodes and numbers
        self._tenants: dict[Share, Tenant] = {}
        self._unmet: defaultdict[int, list[Want]] = defaultdict(list)  # that no node can take
        self._reasons: dict[int, str] = {}  # of models that wait for memory
        by_model: defaultdict[int, list[Share]] = defaultdict(list)
        for share in sorted(shares, key=lambda share: share.id):
            node = self._ledger.nodes.get(share.node)
            if node is None or not (node.is_up or share.is_live):
                self._plan.drop.append(share.id)
            else:
                by_model[share.model].append(share)
                if share.is_retiring and (account := self._ledger.account_of(share)):
                    account.leaving += share.size
        ordered = sorted(models, key=lambda model: model.id)
        self._reviews = {one.id: review(one, by_model.pop(one.id, []), self._ledger, now) for one in ordered}
        stopped = (share for rest in by_model.values() for share in rest if not share.is_retiring)
        for share in stopped:
            self._let_go(share, "it was stopped")

    def run(self) -> Plan:
        for one in self._reviews.values():
            self._book(one)
        wants = [want for one in self._reviews.values() for want in one.wants]
        self._place_pinned(sorted((want for want in wants if want.is_pinned), key=lambda want: want.old is None))
        self._place_in_turns([want for want in wants if not want.is_pinned])
        started = {share.model for share in self._plan.start}
        for one in self._reviews.values():
            self._plan.statuses[one.model.id] = self._status(one, was_started=one.model.id in started)
        return self._plan

    def _book(self, one: Review) -> None:
        """Enters a model's shares in the ledger."""
        for share, why in one.retire.items():
            self._let_go(share, why)
        for index, share in enumerate([*one.pinned, *one.evictable]):
            self._slots[share.model].append((share.node, share.number))
            if account := self._ledger.account_of(share):
                account.models.append(share.model)
                if index < len(one.pinned):
                    self._ledger.book(account, pinned=share.size)
                else:
                    self._ledger.book(account, evictable=share.size)
                    self._tenants[share] = Tenant.of(share, one.model, account, is_extra=index > 0)

    def _let_go(self, share: Share, why: str) -> None:
        """Retires a share that isn't in the ledger."""
        self._plan.retire[share.id] = why
        if account := self._ledger.account_of(share):
            account.leaving += share.size

    def _retire(self, share: Share, why: str) -> None:
        """Retires a share that is in the ledger, unless this plan already has."""
        if share.id in self._plan.retire:
            return
        self._slots[share.model].remove((share.node, share.number))
        if account := self._ledger.account_of(share):
            account.models.remove(share.model)
            self._ledger.book(account, **{"evictable" if self._tenants.pop(share, None) else "pinned": -share.size})
        self._let_go(share, why)

    def _offers(self, want: Want) -> list[Offer]:
        if want.node:
            return self._ledger.offers_of(want.model, want.node)
        offers = self._ledger.best_offers(want.model, {node for node, _ in self._slots[want.model.id]})
        own = self._ledger.account_of(want.old) if want.old else None
        return [*offers, Offer(own, needs)] if own and (needs := self._ledger.needs(want.model, own)) else offers

    def _awaits_a_gpu(self, want: Want, account: Account) -> bool:
        """Tells whether a model would get the RAM only because a node with a GPU is slower to size it."""
        return not (want.node or account.device.gpu) and self._ledger.is_being_sized(want.model, on_a_gpu=True)

    def _twins(self, want: Want, account: Account) -> tuple[int, int]:
        """Returns how many other replicas a model has on a device's node, and on the device itself."""
        on_node = sum(node == account.node.name for node, _ in self._slots[want.model.id])
        on_device = account.models.count(want.model.id)
        if (old := want.old) and old.id not in self._plan.retire and old.node == account.node.name:
            return on_node - 1, on_device - (old.gpu == account.device.gpu)
        return on_node, on_device

    def _take_slot(self, want: Want, account: Account) -> int:
        """Notes that a model gets a replica on a device, and returns its number."""
        slots, node, number = self._slots[want.model.id], account.node.name, want.number
        if want.old and want.old.node == node:
            number = want.old.number
        elif number is None:
            number = next(one for one in range(len(slots) + 1) if (node, one) not in slots)
        slots.append((node, number))
        account.models.append(want.model.id)
        return number

    def _start(self, want: Want, account: Account, number: int, size: int) -> None:
        place = {"node": account.node.name, "number": number, "gpu": account.device.gpu, "size": size}
        replaces = want.old.id if want.old and want.old.id not in self._plan.retire else None
        self._plan.start.append(Share(model=want.model.id, replaces=replaces, reload=want.reload, **place))

    def _place_pinned(self, wants: list[Want]) -> None:
        """Gives each replica a modest share first, and then has those that start together divide the rest."""
        claims: defaultdict[Account, list[_Claim]] = defaultdict(list)
        for want in wants:
            if offer := self._choose_for_pinned(want, claims):
                account, needs = offer
                if want.old:
                    self._succeed(want, want.old, offer)
                claim = _Claim(want, needs, self._take_slot(want, account), needs.first_share(account.room))
                self._ledger.book(account, pinned=claim.size)
                claims[account].append(claim)
            else:
                self._unmet[want.model.id].append(want)
        tenants = Tenants(self._tenants.values(), self._now, callers_wait=True)
        for account, together in claims.items():
            self._settle(account, together)
            for tenant in tenants.on(account) if account.spare < 0 else ():
                if account.spare < 0:
                    self._retire(tenant.share, f"{together[0].want.model.name[:100]} needs its room")

    def _own_bytes(self, want: Want, account: Account) -> int:
        """Returns what a pinned replica would inherit on a device from the one that it replaces."""
        return want.old.size if want.old and self._ledger.account_of(want.old) is account else 0

    def _choose_for_pinned(self, want: Want, claims: dict[Account, list[_Claim]]) -> Offer | None:
        def drawbacks(offer: Offer) -> tuple[bool, bool, tuple[int, int], bool, int, int]:
            account, needs = offer
            room = account.room + self._own_bytes(want, account)
            left = room - sum(claim.needs.whole_bytes - claim.size for claim in claims.get(account, ()))
            must_wait = account.free < _fair_size(needs, room)
            twins = self._twins(want, account)
            return not account.device.gpu, left < needs.whole_bytes, twins, must_wait, -left, account.order

        possible = [
            offer
            for offer in self._offers(want)
            if offer.needs.least_bytes <= offer.account.room + self._own_bytes(want, offer.account)
        ]
        best = min(possible, key=drawbacks, default=None)
        return None if best is None or self._awaits_a_gpu(want, best.account) else best

    def _succeed(self, want: Want, old: Share, offer: Offer) -> None:
        """Leaves a pinned replica serving while its successor loads, if there is room for both, or else retires it."""
        (account, needs), own = offer, self._ledger.account_of(old)
        room = account.room + self._own_bytes(want, account)
        # On a GPU the cache beyond one context is most of a share, and isn't given up for good to spare one pause.
        size = needs.full_share(room) if account.device.gpu else _fair_size(needs, room)
        if own and old.serves and (own is not account or size <= account.free):
            self._ledger.book(own, pinned=-old.size, evictable=old.size)
            self._tenants[old] = Tenant.of(old, want.model, own, is_extra=False)
        else:
            self._retire(old, OUTDATED)

    def _settle(self, account: Account, claims: list[_Claim]) -> None:
        """Raises each claim on a device to its full share. Only the need for a whole context evicts anything."""
        twins: dict[int, int] = {}
        for index, claim in enumerate(claims):
            want, needs, room = claim.want, claim.needs, account.room + claim.size
            rivals = [lack for later in claims[index + 1 :] if (lack := later.needs.whole_bytes - later.size) > 0]
            earlier = min(self._own_bytes(want, account), needs.whole_bytes + needs.extra_bytes)
            size = min(twins.get(want.model.id) or max(needs.full_share(room, rivals), earlier), room)
            size = max(min(size, max(needs.whole_bytes, room - account.evictable - sum(rivals))), claim.size)
            self._ledger.book(account, pinned=size - claim.size)
            twins[want.model.id] = size
            self._start(want, account, claim.number, size)

    def _place_in_turns(self, wants: list[Want]) -> None:
        callers_wait = any(want.model.requests and not want.is_extra for want in wants)
        tenants = Tenants(self._tenants.values(), self._now, callers_wait=callers_wait)
        batches = sum(not (want.model.requests or want.is_extra) for want in wants)

        def position(want: Want) -> tuple[bool, float]:
            return want.is_extra, -inf if want.old else place_in_line(want.model, self._now, batches)

        for want in sorted(wants, key=position):
            waits = want.model.id in self._reasons or want.model.id in self._unmet
            if not (want.is_extra and waits) and not (want.old and want.old.id in self._plan.retire):
                self._place_in_turn(want, tenants)

    def _place_in_turn(self, want: Want, tenants: Tenants) -> None:
        """Places a replica that follows demand: in spare memory, or else in that of replicas whose turn is over.

        It takes only the best kind of place that it could ever have, so that it is the same model at every load.
        """
        offers = [offer for offer in self._offers(want) if offer.needs.least_bytes <= offer.account.room]
        if not offers or self._awaits_a_gpu(want, max(offers, key=_grade).account):
            self._unmet[want.model.id].append(want)
            return
        grade = max(map(_grade, offers))
        offers = [offer for offer in offers if _grade(offer) == grade]
        if (old := want.old) and not (old.serves and any(_size(one) <= one.account.free for one in offers)):
            if tenant := self._tenants.get(old):
                tenants.remove(tenant)
            self._retire(old, OUTDATED)

        def drawbacks(offer: Offer) -> tuple[bool, tuple[int, int], int, int]:
            account = offer.account
            return account.free < _size(offer), self._twins(want, account), -account.free, account.order

        spare = [offer for offer in offers if _size(offer) <= offer.account.spare]
        if offer := min(spare, key=drawbacks) if spare else self._evict_for(want, grade, tenants):
            account, needs, size = *offer, _size(offer)
            if size:  # it takes more cache only from what would hold no further model of its size
                available = account.free if account.free >= size else account.spare
                most = min(size + size // EXTRA_CACHE_PARTS, needs.full_share(account.room))
                size = max(size, min(most, available // (available // size)))
            self._ledger.book(account, evictable=size)
            self._start(want, account, self._take_slot(want, account), size)

    def _evict_for(self, want: Want, grade: tuple[bool, float], tenants: Tenants) -> Offer | None:
        """Makes room for a replica, or keeps the memory that will soonest be had from those that are behind it."""
        model = want.model

        def size_on(account: Account) -> int | None:
            needs = self._ledger.needs(model, account) if bool(account.device.gpu) == grade[0] else None
            if needs is None or needs.least_bytes > account.room or _grade(offer := Offer(account, needs)) != grade:
                return None
            return _size(offer)

        is_due = not want.is_extra and (want.old is not None or due_at(model, self._now) <= self._now)
        if not (found := tenants.find(model, size_on, is_due=is_due)):
            self._reasons[model.id] = _waiting_reason(want, is_due=is_due)
            return None
        account = found[0].account
        offer = Offer(account, account.node.sizings[model.id].needs[account.device.kind])
        for tenant in found:
            tenants.remove(tenant)
        if is_due and (busy := [tenant for tenant in found if tenants.gives_way_at(tenant) > self._now]):
            self._ledger.book(account, promised=max(_size(offer) - sum(one.share.size for one in found), 0))
            names = ", ".join(sorted({tenant.model.name for tenant in busy}))
            self._reasons[model.id] = f"It is next on {account.node.name}, when the turn of {names} is over."
            return None
        for tenant in found:
            self._retire(tenant.share, f"{model.name[:100]} needs its room")
        return offer

    def _status(self, one: Review, *, was_started: bool) -> Status:
        """Returns a model's status, and refuses what it can't have."""
        model, before, now = one.model, one.model.status, self._now
        is_placed, unmet = bool(self._slots[model.id]), self._unmet[model.id]
        if not (is_placed or one.wants or model.per_node):  # it is unloaded, and operators should know if it can't load
            offers = self._ledger.best_offers(model, set())
            if not any(needs.least_bytes <= account.room for account, needs in offers):
                unmet = [Want(model=model, is_pinned=False)]
        reason, is_blocked = self._reasons.get(model.id, ""), False
        if not self._ledger.matching(model):
            labels = ", ".join(sorted(model.labels))
            reason, is_blocked = f"No node that is up has the labels {labels}." if labels else "No node is up.", True
        elif unmet and self._ledger.is_being_sized(model):
            self._plan.undecided.add(model.id)
            reason = SIZING
        elif unmet:
            reason, is_blocked = self._refuse(one, unmet), True
        had_its_turn = was_started or (bool(one.evictable) and not is_placed)  # it goes to the back of the line
        return Status(
            reason=reason,
            is_blocked=is_blocked and not self._slots[model.id],
            short_since=_since(before.short_since, now) if one.is_short and not had_its_turn else None,
            surplus_since=_since(before.surplus_since, now) if one.has_surplus else None,
        )

    def _refuse(self, one: Review, unmet: list[Want]) -> str:
        """Returns why these replicas can't be had. They count as failed unless the model runs on another node."""
        model, errors = one.model, {}
        for want in unmet:
            if want.old and (one.is_proven or not want.old.serves):  # no revert is coming that would bring it back
                self._retire(want.old, OUTDATED)
        hosts = {node for node, _ in self._slots[model.id]}
        for want in unmet if model.per_node else unmet[:1]:
            node = want.node or self._nearest_miss(want)
            is_booked = want.old and want.is_pinned and want.old.id not in self._plan.retire
            error = errors[node.name] = self._ledger.misfit(model, node, want.old if is_booked else None)
            if (want.reload and not one.is_proven) or hosts <= ({node.name} if want.node else set()):
                refusal = {"node": node.name, "number": want.number or 0, "error": error, "reload": want.reload}
                self._plan.refusals.append(Refusal(model=model.id, **refusal))
        return " ".join(f"On {node}: {error}" for node, error in list(errors.items())[:NODES_NAMED])

    def _nearest_miss(self, want: Want) -> NodeFacts:
        """Returns the node whose reason tells an operator most: the one that lacks least memory, or else any."""
        offers = self._ledger.best_offers(want.model, set())
        if best := min(offers, key=lambda offer: offer.needs.least_bytes - offer.account.room, default=None):
            return best.account.node
        nodes = [node for node in self._ledger.matching(want.model).values() if current_sizing(want.model, node)]
        return max(nodes, key=lambda node: len(node.devices))


def _fair_size(needs: MemoryNeeds, room: int) -> int:
    """Returns the share for a whole context, or for as much of one as the model would get of this room."""
    return min(needs.whole_bytes, needs.full_share(room))


def _size(offer: Offer) -> int:
    return _fair_size(offer.needs, offer.account.room)


def _grade(offer: Offer) -> tuple[bool, float]:
    """Ranks the kinds of place: a GPU before the RAM, and then by how much of its context a model would get."""
    size = _size(offer)
    return bool(offer.account.device.gpu), inf if size == offer.needs.whole_bytes else size


def _since(before: float | None, now: float) -> float:
    return now if before is None else before


def _waiting_reason(want: Want, *, is_due: bool) -> str:
    if want.is_extra:
        return "It could use another replica, and no memory is free for one."
    if is_due:
        return "It is in line for memory, behind models that have waited longer."
    return "Its batch rows wait for memory, which models with work are using."
