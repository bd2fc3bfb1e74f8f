"""The filters and tags with which the console's templates write figures, states and icons."""

from datetime import datetime
from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import format_html

from inference_site.accounts.models import ApiKey
from inference_site.console.forms import wording
from inference_site.protocols.table import POOLING

register = template.Library()
register.filter(wording.with_labels)

NOTHING = "\N{EN DASH}"
TONES = {
    "good": ("ready", "completed", "active"),
    "bad": ("failed", "no answers", "revoked", "offline"),
    "busy": ("downloading", "loading", "running", "in_progress", "validating", "finalizing", "checking", "searching"),
    "warn": ("on_fallback", "draining", "cancelling", "expired", "deactivated", "waiting"),
}
FINAL = ("completed", "no answers", "failed", "cancelled", "expired", "revoked")  # true even on a page that is stale
TASKS = {"generate": "Generation", "embed": "Embedding", "score": "Reranking", "classify": "Classification"}
BACKENDS = {"own": "Our own decoder", "general": "Transformers backend"}


@register.filter
def count(number: float | None) -> str:
    """Writes a number as in 12,345 or 0.25."""
    return NOTHING if number is None else f"{number:,.0f}" if number >= 10 or number % 1 == 0 else f"{number:.2g}"


@register.filter
def seconds(length: float | None) -> str:
    """Writes a duration in the unit that suits it, from milliseconds to hours."""
    if length is None:
        return NOTHING
    for most, size, unit in ((0.9995, 0.001, "ms"), (120, 1, "s"), (7200, 60, "min")):
        if length < most:
            return f"{length / size:.{int(length / size < 10)}f}\N{NO-BREAK SPACE}{unit}"
    return f"{length / 3600:.1f}\N{NO-BREAK SPACE}h"


@register.filter
def share(part: float | None) -> str:
    """Writes a fraction as a percentage. Only the whole is 100%."""
    if part is not None and 0.99 < part < 1:
        return f"{min(part, 0.999):.1%}"
    return NOTHING if part is None else f"{part:.1%}" if 0 < part < 0.1 else f"{part:.0%}"


@register.filter
def share_of(part: int, whole: int) -> str:
    return share(part / whole if whole else None)


@register.filter
def figure(number: float | None, unit: str) -> str:
    """Writes a chart's number in the chart's unit."""
    return {"count": count, "seconds": seconds, "share": share}[unit](number) if number is not None else NOTHING


@register.filter
def percent_of(part: float, whole: float | None) -> str:
    """Returns the CSS width of a bar."""
    return f"{min(100 * part / whole, 100) if whole else 0:.2f}%"


@register.filter
def until(start: datetime | None, end: datetime | None) -> str:
    """Writes the time between two moments."""
    return seconds((end - start).total_seconds()) if start and end else NOTHING


@register.filter
def moment(at: datetime | None) -> str:
    """Writes a moment briefly, with the whole of it as a tooltip."""
    if at is None:
        return NOTHING
    shown = f"{at:%b} {at.day}, {at:%H:%M:%S}" if at.year == timezone.now().year else f"{at:%b} {at.day}, {at:%Y}"
    return format_html(
        '<time datetime="{0}" title="{1} UTC">{2}</time>', at.isoformat(), f"{at:%Y-%m-%d %H:%M:%S}", shown
    )


@register.filter
def badge(state: str) -> str:
    """Writes a state as a coloured badge."""
    tone = next((tone for tone, states in TONES.items() if state in states), "plain")
    passing = "" if state in FINAL else " data-passing"
    return format_html('<span class="c-badge c-{}"{}>{}</span>', tone, passing, str(state).replace("_", " "))


@register.filter
def backend(name: str) -> str:
    """Names the backend that a model's `route` stands for."""
    return BACKENDS.get(name, name)


@register.filter
def task(name: str) -> str:
    """Names what a model is for."""
    return TASKS.get(name, name)


@register.filter
def pools(kind: str) -> bool:
    """Tells whether requests of this kind are answered with vectors or scores."""
    return any(protocol.kind == kind for protocol in POOLING)


@register.filter
def modalities(limits: dict[str, int]) -> str:
    """Lists the kinds of input that a model takes."""
    names = {"image": "pictures", "video": "clips"}
    return ", ".join(["Text", *(names.get(name, name) for name, most in limits.items() if most)])


@register.filter
def rate_limits(key: ApiKey) -> list[str]:
    """Returns a phrase for each rate limit that a key has."""
    limits = {
        "requests a minute": key.requests_per_minute,
        "tokens a minute": key.tokens_per_minute,
        "at once": key.concurrent_requests,
    }
    return [f"{count(most)} {what}" for what, most in limits.items() if most]


@register.simple_tag
def icon(name: Any) -> str:
    return format_html('<span class="material-symbols-outlined c-icon" aria-hidden="true" data-icon="{}"></span>', name)
