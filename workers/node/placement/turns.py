"""Says which replicas give way to a model that needs their memory, and when.

A replica that has work keeps its memory for a turn, so that loading never takes most of the time. Models that wait are
served in the order in which they came, with batches further back, so that none waits for ever.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf

from workers.node.placement.accounts import Account, Place, place_of
from workers.node.placement.facts import ModelFacts, Share
from workers.node.placement.ledger import Ledger, devices_for

TURN_SECONDS = 10  # the shortest turn
TURN_LOADS = 3  # a turn is at least so many times as long as its load took
BATCH_TURN_SECONDS = 120  # between batches, and the wait after which a batch is due. Also the longest of any turn
IDLE_AFTER_SECONDS = 1  # with no work, so that a client's pause between two requests doesn't end a turn
UNUSED_AFTER_SECONDS = 5  # the same, for a model that isn't due


def due_at(model: ModelFacts, now: float) -> float:
    """Returns from when a model with no replica may end another's turn. Callers are due at once, and batches later."""
    since = now if model.status.short_since is None else model.status.short_since
    return since if model.requests else since + BATCH_TURN_SECONDS


def place_in_line(model: ModelFacts, now: float, batches_waiting: int) -> float:
    """Returns what the line is sorted by. A batch goes before callers only once it has waited for more than a round."""
    return due_at(model, now) + (0 if model.requests else batches_waiting * BATCH_TURN_SECONDS)


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Tenant:
    """A share that can be evicted."""

    share: Share
    model: ModelFacts
    accounts: Sequence[Account]
    unused_at: float  # from when it gives way to a model that isn't due
    turn_ends_at: float  # from when it gives way to one that is
    batch_turn_ends_at: float  # the same, while only batches are waiting

    @classmethod
    def of(cls, share: Share, model: ModelFacts, accounts: Sequence[Account], *, is_extra: bool) -> "Tenant":
        """Works out when a share gives way. `is_extra` means that its model has another."""
        unused = turn = batch_turn = inf
        if share.ready_at is not None:
            seconds = min(max(TURN_SECONDS, TURN_LOADS * share.load_seconds), BATCH_TURN_SECONDS)
            turn = share.ready_at + seconds
            batch_turn = share.ready_at + BATCH_TURN_SECONDS if model.batch_rows else turn
        if share.is_stuck:
            unused = turn = batch_turn = -inf
        elif not model.work:
            unused = share.used_at + UNUSED_AFTER_SECONDS
            turn = batch_turn = min(turn, share.used_at + IDLE_AFTER_SECONDS)
        elif is_extra:
            turn = batch_turn = -inf
        times = {"unused_at": unused, "turn_ends_at": turn, "batch_turn_ends_at": batch_turn}
        return cls(share=share, model=model, accounts=accounts, **times)


class Tenants:
    """The shares that can still be evicted in this plan, with the one whose loss costs least first."""

    def __init__(self, tenants: Iterable[Tenant], now: float, *, callers_wait: bool) -> None:
        self._now, self._callers_wait = now, callers_wait
        ordered = sorted(tenants, key=self._cost)
        self._all = dict.fromkeys(ordered)
        self._unused = dict.fromkeys(tenant for tenant in ordered if tenant.unused_at <= now)

    def gives_way_at(self, tenant: Tenant) -> float:
        """Returns from when a share gives way to a model that is due."""
        return tenant.turn_ends_at if self._callers_wait else tenant.batch_turn_ends_at

    def remove(self, tenant: Tenant) -> None:
        self._all.pop(tenant, None)
        self._unused.pop(tenant, None)

    def on(self, account: Account) -> list[Tenant]:
        return [tenant for tenant in self._all if account in tenant.accounts]

    def find(
        self, model: ModelFacts, ledger: Ledger, size_on: Callable[[Account], int | None], *, is_due: bool
    ) -> tuple[Place, list[Tenant]] | None:
        """Returns the place that would soonest have room for a model, with the shares that must give way there.

        `size_on` gives what it needs of a device, or None if it can't use it. One that isn't due gets only unused ones.
        """
        lacking: dict[Account, float] = {}
        found: list[Tenant] = []

        def lacks(account: Account) -> float:
            if account not in lacking:
                lacking[account] = inf if (size := size_on(account)) is None else size - account.spare
            return lacking[account]

        for tenant in self._all if is_due else self._unused:
            if tenant.model is model:
                continue
            found.append(tenant)
            for account in tenant.accounts:
                lacking[account] = lacks(account) - tenant.share.size
            if first := next((account for account in tenant.accounts if lacking[account] <= 0), None):
                count = devices_for(model, first)
                others = (one for one in ledger.alike(first) if count > 1 and one is not first and lacks(one) <= 0)
                if len(accounts := [first, *others][:count]) == count:
                    return place_of(accounts), _without_needless(found, {one: -lacking[one] for one in accounts})
        return None

    def _cost(self, tenant: Tenant) -> tuple[float, bool, float, int]:
        at, is_busy = self.gives_way_at(tenant), tenant.model.work > 0
        return max(at, self._now), is_busy, at if is_busy else tenant.share.used_at, tenant.share.id


def _without_needless(tenants: list[Tenant], excess: dict[Account, float]) -> list[Tenant]:
    """Leaves out, from the costliest on, those without which the rest still free enough of these devices."""
    needed: list[Tenant] = []
    for tenant in reversed(tenants):
        shared = [account for account in tenant.accounts if account in excess]
        if shared and (not needed or any(tenant.share.size > excess[account] for account in shared)):
            needed.append(tenant)
        else:
            excess |= {account: excess[account] - tenant.share.size for account in shared}
    return needed
