"""The planner's account of one device's memory, and the places that a replica can have: a device, or several GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.types import MemoryNeeds
from workers.node.placement.facts import DeviceFacts, NodeFacts


@dataclass(eq=False, slots=True)
class Account:
    """One device's memory, by who holds it."""

    node: NodeFacts
    device: DeviceFacts
    group: int  # of the devices that are alike
    order: int  # among all devices, to break ties
    pinned: int = 0  # by replicas that never give way
    evictable: int = 0
    promised: int = 0  # to a model that waits for its turn here
    leaving: int = 0
    models: list[int] = field(default_factory=list)  # one entry for each share that isn't retiring

    @property
    def accounts(self) -> tuple["Account", ...]:
        return (self,)

    @property
    def room(self) -> int:
        """The bytes that a model could have if all replicas that can give way did."""
        return self.device.usable_bytes - self.pinned

    @property
    def spare(self) -> int:
        """The bytes that a model can have without evicting any."""
        return self.device.usable_bytes - self.pinned - self.evictable - self.promised

    @property
    def free(self) -> int:
        """The bytes that a model can have at once."""
        return self.spare - self.leaving


@dataclass(frozen=True, slots=True)
class Cards:
    """GPUs of one node and kind, for a split replica. It takes the same of each, so together they have the least."""

    accounts: tuple[Account, ...]

    @property
    def node(self) -> NodeFacts:
        return self.accounts[0].node

    @property
    def device(self) -> DeviceFacts:
        return self.accounts[0].device

    @property
    def order(self) -> int:
        return self.accounts[0].order

    @property
    def room(self) -> int:
        return min(account.room for account in self.accounts)

    @property
    def spare(self) -> int:
        return min(account.spare for account in self.accounts)

    @property
    def free(self) -> int:
        return min(account.free for account in self.accounts)


Place = Account | Cards


def place_of(accounts: Iterable[Account]) -> Place:
    first, *others = sorted(accounts, key=lambda account: account.order)
    return Cards((first, *others)) if others else first


class Offer(NamedTuple):
    """A place where a model can run, and what it needs of each device there."""

    place: Place
    needs: MemoryNeeds
