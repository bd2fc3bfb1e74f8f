"""The planner's account of every device's memory, and its search for devices that could take a model.

The shares on a device that aren't retiring never add up to more than it has. Retiring ones may be there on top of
that, so a node starts a replica only when `may_start` says that the memory is really free.
"""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nlargest
from typing import Any

from engine.types import MemoryNeeds
from inference_site.registry.sizings import Sizing
from workers.node.placement.accounts import Account, Offer, place_of
from workers.node.placement.facts import ModelFacts, NodeFacts, Share

GIB = 2**30


def may_start(size: int, *, staying: int, leaving: int, usable: int) -> bool:
    """Tells whether a share can be used now, beside the bytes of the device's processes that stay and that leave."""
    return not leaving or staying + leaving + size <= usable


def _most_room(account: Account) -> tuple[int, int]:
    return -account.room, account.order


def _most_spare(account: Account) -> tuple[int, int]:
    return -account.spare, account.order


def devices_for(model: ModelFacts, account: Account) -> int:
    """Returns how many devices like this one a replica takes. The RAM holds all its ranks."""
    return model.ranks if account.device.gpu else 1


def current_sizing(model: ModelFacts, node: NodeFacts) -> Sizing | None:
    """Returns what a node knows of a model as it is now, or None until it has sized it."""
    sizing = node.sizings.get(model.id)
    return sizing if sizing and sizing.is_current(model.sizing_key, model.saved) else None


class Ledger:
    """The accounts of all devices. Those that are alike are kept in order, so that a search reads only a few."""

    def __init__(self, nodes: Sequence[NodeFacts]) -> None:
        self.nodes = {node.name: node for node in sorted(nodes, key=lambda node: node.name)}
        self._accounts: dict[tuple[str, str], Account] = {}
        self._matching: dict[frozenset[str], dict[str, NodeFacts]] = {}
        groups: dict[tuple[str, bool], int] = {}
        self._by_room: defaultdict[int, list[Account]] = defaultdict(list)
        self._by_spare: defaultdict[int, list[Account]] = defaultdict(list)
        for node in self.nodes.values():
            has_gpu = any(device.gpu for device in node.devices)
            for device in node.devices:
                group = groups.setdefault((device.kind, has_gpu), len(groups))
                account = self._accounts[node.name, device.gpu] = Account(node, device, group, len(self._accounts))
                self._insert(account)

    def accounts_of(self, share: Share) -> list[Account]:
        """Returns the accounts of a share's devices, as far as those are still reported."""
        return [account for gpu in share.gpu.split(",") if (account := self._accounts.get((share.node, gpu)))]

    def alike(self, account: Account) -> list[Account]:
        """Returns the accounts of all devices of this one's node and kind."""
        node, kind = account.node, account.device.kind
        return [self._accounts[node.name, device.gpu] for device in node.devices if device.kind == kind]

    def book(self, accounts: Iterable[Account], *, pinned: int = 0, evictable: int = 0, promised: int = 0) -> None:
        """Adds these bytes to each account. They may be negative."""
        for account in accounts:
            if account.node.is_up:
                self._by_room[account.group].remove(account)
                self._by_spare[account.group].remove(account)
            account.pinned += pinned
            account.evictable += evictable
            account.promised += promised
            self._insert(account)

    def matching(self, model: ModelFacts) -> dict[str, NodeFacts]:
        """Returns the nodes that are up and have a model's labels, by name."""
        if model.labels not in self._matching:
            nodes = {name: node for name, node in self.nodes.items() if node.is_up and model.labels <= node.labels}
            self._matching[model.labels] = nodes
        return self._matching[model.labels]

    def is_being_sized(self, model: ModelFacts, *, on_a_gpu: bool = False) -> bool:
        """Tells whether a node that has its labels, and a GPU if that is asked, has yet to size a model."""
        unsized = (node for node in self.matching(model).values() if current_sizing(model, node) is None)
        return any(not on_a_gpu or any(device.gpu for device in node.devices) for node in unsized)

    def needs(self, model: ModelFacts, account: Account) -> MemoryNeeds | None:
        """Returns what a model needs of a device, or None if it can't run there or isn't yet known to."""
        if account.node.name in self.matching(model) and (sizing := current_sizing(model, account.node)):
            return None if sizing.problem else sizing.needs.get(account.device.kind)
        return None

    def offers_of(self, model: ModelFacts, node: NodeFacts, old: Share | None = None) -> list[Offer]:
        """Returns the places on one node where a model can run, however full they are.

        A split model is offered only the best sets of GPUs by each measure. One counts what `old` has as its own.
        """
        accounts = (self._accounts[node.name, device.gpu] for device in node.devices)
        usable = {account: needs for account in accounts if (needs := self.needs(model, account))}
        if model.ranks == 1:
            return [Offer(*both) for both in usable.items()]
        own = dict.fromkeys(self.accounts_of(old), old.size) if old else {}
        measures: list[Callable[[Account], Any]] = [
            lambda one: one.room + own.get(one, 0),
            lambda one: one.room,
            lambda one: one.spare,
            lambda one: (model.id not in one.models, one.free),
        ]
        offers = []
        for first, needs in usable.items():
            alike, count = self.alike(first), devices_for(model, first)
            if first is alike[0] and len(alike) >= count:
                offers += [Offer(place_of(nlargest(count, alike, measure)), needs) for measure in measures]
        return list(dict.fromkeys(offers))

    def best_offers(self, model: ModelFacts, taken: set[str]) -> list[Offer]:
        """Returns a few devices, among which is the best for a model by any of our measures.

        Of each kind, they are those with the most room and the most spare memory, with and without a replica of the
        model on their node. `taken` names the nodes that have one.
        """
        lists = (*self._by_room.values(), *self._by_spare.values())
        return [offer for accounts in lists for offer in self._first_offers(model, accounts, taken)]

    def misfit(self, model: ModelFacts, node: NodeFacts, old: Share | None = None) -> str:
        """Returns why a node that has sized a model can't take it in place of `old`, with what to change."""
        sizing = node.sizings[model.id]
        if not self.offers_of(model, node):
            return sizing.problem or "The node no longer reports the device that it was sized for."
        accounts = (self._accounts[node.name, device.gpu] for device in node.devices)
        offers = [(account, needs) for account in accounts if (needs := self.needs(model, account))]
        own = {account: old.size if old and account in self.accounts_of(old) else 0 for account, _ in offers}
        figures = "; ".join(
            f"{account.device.name} has {max(account.room + own[account], 0) / GIB:.1f} GiB left, "
            f"and it needs {needs.least_bytes / GIB:.1f} GiB"
            for account, needs in offers
        )
        count = devices_for(model, offers[0][0])
        best = nlargest(count, own, lambda account: account.room + own[account])[-1]
        gpus = f"set of {count} GPUs" if count > 1 else "GPU"
        where = f"fits on no {gpus} of this node" if best.device.gpu else "doesn't fit in this node's memory"
        sentences = [f"It {where}: {figures}.", sizing.advice]
        if (held := best.pinned - own[best]) > 0:
            freeing = "which stopping one, shortening its context or making it on_demand would free"
            sentences.append(f"Other replicas hold {held / GIB:.1f} GiB, {freeing}.")
        return " ".join(filter(None, sentences))

    def _first_offers(self, model: ModelFacts, accounts: list[Account], taken: set[str]) -> Iterator[Offer]:
        """Yields the first device that can run a model, the first without a replica of it, and the first node so.

        For a split model, a node's turn comes with the last of as many devices as it takes.
        """
        matching, seen = self.matching(model), 3
        met: Counter[str] = Counter()  # devices, by node
        without: Counter[str] = Counter()  # those of them that have no replica of it
        for account in accounts:
            node = account.node
            if node.name not in matching or not (sizing := current_sizing(model, node)) or sizing.problem:
                continue
            if (needs := sizing.needs.get(account.device.kind)) is None:  # then it runs on none of these
                return
            met[node.name] += 1
            without[node.name] += model.id not in account.models
            count = devices_for(model, account)
            if met[node.name] >= count and (nearness := (node.name in taken) + (without[node.name] < count)) < seen:
                yield from self.offers_of(model, node) if count > 1 else [Offer(account, needs)]
                if (seen := nearness) == 0:
                    return

    def _insert(self, account: Account) -> None:
        if account.node.is_up:
            insort(self._by_room[account.group], account, key=_most_room)
            insort(self._by_spare[account.group], account, key=_most_spare)
