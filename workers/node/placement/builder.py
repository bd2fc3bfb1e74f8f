"""A plan while it is being made, with the ledger as that plan would leave it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from engine.types import MemoryNeeds
from workers.node.placement.accounts import Offer, Place
from workers.node.placement.facts import NodeFacts, Plan, Share
from workers.node.placement.ledger import Ledger
from workers.node.placement.turns import Tenant
from workers.node.placement.wants import Review, Want


def fair_size(needs: MemoryNeeds, room: int) -> int:
    """Returns the share for a whole context, or for as much of one as the model would get of this room."""
    return min(needs.whole_bytes, needs.full_share(room))


class PlanBuilder:
    """Keeps the plan, the ledger and each model's slots in step."""

    def __init__(self, nodes: Sequence[NodeFacts], now: float) -> None:
        self.now, self.ledger, self.plan = now, Ledger(nodes), Plan()
        self.slots: defaultdict[int, list[tuple[str, int]]] = defaultdict(list)  # each model's nodes and numbers
        self.tenants: dict[Share, Tenant] = {}
        self.unmet: defaultdict[int, list[Want]] = defaultdict(list)  # that no node can take
        self.reasons: dict[int, str] = {}  # of models that wait for memory

    def book(self, one: Review) -> None:
        """Enters a model's shares in the ledger."""
        for share, why in one.retire.items():
            self.let_go(share, why)
        for index, share in enumerate([*one.pinned, *one.evictable]):
            self.slots[share.model].append((share.node, share.number))
            accounts = self.ledger.accounts_of(share)
            for account in accounts:
                account.models.append(share.model)
            if index < len(one.pinned):
                self.ledger.book(accounts, pinned=share.size)
            elif accounts:
                self.ledger.book(accounts, evictable=share.size)
                self.tenants[share] = Tenant.of(share, one.model, accounts, is_extra=index > 0)

    def let_go(self, share: Share, why: str) -> None:
        """Retires a share that isn't in the ledger."""
        self.plan.retire[share.id] = why
        for account in self.ledger.accounts_of(share):
            account.leaving += share.size

    def retire(self, share: Share, why: str) -> None:
        """Retires a share that is in the ledger, unless this plan already has."""
        if share.id in self.plan.retire:
            return
        self.slots[share.model].remove((share.node, share.number))
        for account in (accounts := self.ledger.accounts_of(share)):
            account.models.remove(share.model)
        self.ledger.book(accounts, **{"evictable" if self.tenants.pop(share, None) else "pinned": -share.size})
        self.let_go(share, why)

    def offers(self, want: Want) -> list[Offer]:
        """Returns the places that are worth considering for a replica, however full they are."""
        model, old = want.model, want.old
        if want.node:
            return self.ledger.offers_of(model, want.node, old)
        offers = self.ledger.best_offers(model, {node for node, _ in self.slots[model.id]})
        own = set(self.ledger.accounts_of(old)) if old else set()
        beside = self.ledger.offers_of(model, self.ledger.nodes[old.node], old) if old else []
        return offers + [offer for offer in beside if own.intersection(offer.place.accounts)]

    def awaits_a_gpu(self, want: Want, place: Place) -> bool:
        """Tells whether a model would get the RAM only because a node with a GPU is slower to size it."""
        return not (want.node or place.device.gpu) and self.ledger.is_being_sized(want.model, on_a_gpu=True)

    def twins(self, want: Want, place: Place) -> tuple[int, int]:
        """Returns how many other replicas a model has on a place's node, and on its devices themselves."""
        on_node = sum(node == place.node.name for node, _ in self.slots[want.model.id])
        on_devices = sum(account.models.count(want.model.id) for account in place.accounts)
        if (old := want.old) and old.id not in self.plan.retire and old.node == place.node.name:
            return on_node - 1, on_devices - sum(account in place.accounts for account in self.ledger.accounts_of(old))
        return on_node, on_devices

    def take_slot(self, want: Want, place: Place) -> int:
        """Notes that a model gets a replica in a place, and returns its number."""
        slots, node, number = self.slots[want.model.id], place.node.name, want.number
        if want.old and want.old.node == node:
            number = want.old.number
        elif number is None:
            number = next(one for one in range(len(slots) + 1) if (node, one) not in slots)
        slots.append((node, number))
        for account in place.accounts:
            account.models.append(want.model.id)
        return number

    def start(self, want: Want, place: Place, number: int, size: int) -> None:
        """Adds a new share to the plan. Its slot and its bytes have been booked."""
        gpu = ",".join(account.device.gpu for account in place.accounts)
        where: dict[str, Any] = {"node": place.node.name, "number": number, "gpu": gpu, "size": size}
        replaces = want.old.id if want.old and want.old.id not in self.plan.retire else None
        self.plan.start.append(Share(model=want.model.id, replaces=replaces, reload=want.reload, **where))
