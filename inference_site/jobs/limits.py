"""Enforces a key's limits and its team's budget. They are judged in the database, so web processes count as one."""

import math
from datetime import date, datetime, timedelta
from typing import NamedTuple, NoReturn

from django.db import transaction
from django.db.models import Case, F, Max, Q, QuerySet, Sum, When
from django.utils import timezone

from inference_site.accounts.models import ApiKey, Team
from inference_site.common.errors import NO_QUOTA, ApiError, Failure
from inference_site.db.compiled import compiled
from inference_site.jobs.models import Request
from inference_site.usage.models import TOKENS, Charge, month_start, next_month_start, tokens_since

MINUTE = timedelta(minutes=1)


class Budgets(NamedTuple):
    """The tokens that a key and its team have left for the month. None is no budget."""

    key: int | None = None
    team: int | None = None

    @classmethod
    def of(cls, key_id: int) -> "Budgets":
        start = month_start()
        return cls(*_tokens_left(key_id, start, start.date()).first() or ())


def tokens_left(key_id: int) -> int | None:
    """Returns what is left of the key's budget or its team's, whichever is less, or None if neither has one."""
    return min((left for left in Budgets.of(key_id) if left is not None), default=None)


@transaction.atomic
def reserve_tokens(request: Request, tokens: int) -> bool:
    """Sets tokens aside for a running request. Returns False if others of its key or team might need them."""
    if request.team_id:
        _lock_team(request.team_id).all()
    _lock_key(request.key_id).all()
    # Reservations are read before charges, so a request that ends in between is counted twice rather than missed.
    payers = {"of_key": Q(key=request.key_id), "of_team": Q(team=request.team_id or 0)}
    others = Request.objects.running().exclude(pk=request.pk)
    reserved = others.aggregate(**{name: Sum("reserved_tokens", filter=its, default=0) for name, its in payers.items()})
    for name, left in zip(payers, Budgets.of(request.key_id), strict=True):
        if left is not None and reserved[name] + tokens > left:
            return False
    request.reserve(tokens)
    return True


def follow_team(key: ApiKey) -> None:
    """Has a key's unfinished work take the turn and the budget of the team that the key is in now."""
    Request.objects.unfinished().of_keys(key.pk).update(team=key.team_id)


def check_budget(key: ApiKey) -> None:
    """Raises `ApiError` if the key or its team has spent its budget for the month."""
    if key.monthly_tokens is None and key.team_id is None:
        return
    left = Budgets.of(key.pk)
    if left.key is not None and left.key <= 0:
        spent = f"This key has used its {key.monthly_tokens} tokens"
    elif left.team is not None and left.team <= 0:
        spent = "This key's team has used its tokens"
    else:
        return
    message = f"{spent} for the month. It gets more on {next_month_start():%Y-%m-%d}, or from an operator."
    raise ApiError(Failure(429, NO_QUOTA, message))


class Admission:
    """Checks one request against its key's limits. It adds to `headers` those that say where the key stands."""

    def __init__(self, key: ApiKey, headers: dict[str, str] | None = None) -> None:
        self.headers = {} if headers is None else headers
        self.key = key
        self._refusals: list[tuple[timedelta, str]] = []  # how long to wait, and for which limit

    @transaction.atomic
    def check(self) -> None:
        """Raises the `ApiError` that `admit` would raise now, and uses up nothing."""
        self.admit()
        transaction.set_rollback(True)

    def admit(self) -> None:
        """Counts the request against the limits, or raises `ApiError`. It must be stored in the same transaction."""
        key = self.key
        check_budget(key)
        if not (key.requests_per_minute or key.tokens_per_minute or key.concurrent_requests):
            return
        (refilled_at,) = _lock_key(key.pk).all()
        now = timezone.now()
        if key.tokens_per_minute:
            self._check_tokens(key.tokens_per_minute, now)
        if key.concurrent_requests:
            self._check_concurrent(key.concurrent_requests)
        if key.requests_per_minute:
            _key(key.pk).update(refilled_at=now + self._take_request(key.requests_per_minute, refilled_at - now))
        if self._refusals:
            self._refuse(*max(self._refusals))

    def _check_tokens(self, limit: int, now: datetime) -> None:
        since = now - MINUTE
        used, last = _tokens_used(self.key.pk, since).first() or (0, since)
        self._report("tokens", limit, limit - used, last - since)
        if (excess := used - limit) >= 0:
            wait = timedelta()
            for at, tokens in _charges(self.key.pk, since).order_by("at").values_list("at", TOKENS):
                wait, excess = at + MINUTE - now, excess - tokens
                if excess < 0:
                    break
            self._refusals.append((wait, f"{limit} tokens a minute"))

    def _check_concurrent(self, limit: int) -> None:
        if (_count_unfinished(self.key.pk).first() or 0) >= limit:
            self._refusals.append((timedelta(seconds=1), f"{limit} requests at once"))

    def _take_request(self, limit: int, until_full: timedelta) -> timedelta:
        """Takes one from a bucket of `limit` that refills evenly in a minute. Returns the time until it is full."""
        each = MINUTE // limit
        until_full = min(max(until_full, timedelta()), MINUTE)
        if until_full + each > MINUTE:
            self._refusals.append((until_full + each - MINUTE, f"{limit} requests a minute"))
        if not self._refusals:
            until_full += each
        self._report("requests", limit, min(limit, (MINUTE - until_full) // each), until_full)
        return until_full

    def _report(self, what: str, limit: int, left: int, until_full: timedelta) -> None:
        facts = {"limit": limit, "remaining": max(left, 0), "reset": f"{round(until_full.total_seconds(), 3):g}s"}
        self.headers |= {f"x-ratelimit-{name}-{what}": str(value) for name, value in facts.items()}

    def _refuse(self, wait: timedelta, limit: str) -> NoReturn:
        seconds = math.ceil(wait.total_seconds())
        self.headers |= {"Retry-After": str(seconds), "retry-after-ms": str(math.ceil(wait.total_seconds() * 1000))}
        message = f"This key has reached its limit of {limit}. Try again in {seconds} s."
        raise ApiError(Failure(429, "rate_limit_exceeded", message))


def _charges(key_id: int, since: datetime) -> QuerySet[Charge]:
    return Charge.objects.filter(key=key_id, batched=False, at__gt=since)


@compiled
def _tokens_used(key_id: int, since: datetime) -> QuerySet[Charge, tuple[int, datetime]]:
    """Selects the sum of those charges and the time of the last, if there are any."""
    sums = _charges(key_id, since).values("key").annotate(tokens=Sum(TOKENS), last=Max("at"))
    return sums.values_list("tokens", "last")


@compiled
def _tokens_left(key_id: int, start: datetime, first_day: date) -> QuerySet[ApiKey, tuple[int | None, int | None]]:
    def left(budget: str, of: str, its_id: str) -> Case:
        return Case(When(Q((f"{budget}__isnull", False)), F(budget) - tokens_since(start, first_day, of, its_id)))

    budgets = left("monthly_tokens", "key", "pk"), left("team__monthly_tokens", "team", "team")
    return ApiKey.objects.filter(pk=key_id).values_list(*budgets)


@compiled
def _count_unfinished(key_id: int) -> QuerySet[Request, int]:
    return Request.objects.single().unfinished().of_keys(key_id).counted()


@compiled
def _key(key_id: int) -> QuerySet[ApiKey]:
    return ApiKey.objects.filter(pk=key_id)


@compiled
def _lock_team(team_id: int) -> QuerySet[Team, int]:
    return Team.objects.filter(pk=team_id).select_for_update(no_key=True).values_list("pk", flat=True)


@compiled
def _lock_key(key_id: int) -> QuerySet[ApiKey, datetime]:
    return ApiKey.objects.filter(pk=key_id).select_for_update(no_key=True).values_list("refilled_at", flat=True)
