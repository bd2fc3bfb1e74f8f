"""How the console's templates write figures, states and icons."""

from datetime import datetime
from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import format_html

from inference_site.accounts.models import ApiKey

register = template.Library()

NOTHING = "\N{EN DASH}"
TONES = {
    "good": ("ready", "completed", "active"),
    "bad": ("failed", "revoked", "silent"),
    "busy": ("downloading", "loading", "running", "in_progress", "validating", "finalizing", "checking", "searching"),
    "warn": ("draining", "cancelling", "expired", "waiting"),
}
ROUTES = {"own": "Our own decoder", "general": "Transformers' layers over our attention"}


@register.filter
def count(number: float | None) -> str:
    return NOTHING if number is None else f"{number:,.0f}" if number >= 10 or number % 1 == 0 else f"{number:.2g}"


@register.filter
def compact(number: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return count(number)


@register.filter
def seconds(length: float | None) -> str:
    if length is None:
        return NOTHING
    for most, size, unit in ((0.9995, 0.001, "ms"), (120, 1, "s"), (7200, 60, "min")):
        if length < most:
            return f"{length / size:.{int(length / size < 10)}f}\N{NO-BREAK SPACE}{unit}"
    return f"{length / 3600:.1f}\N{NO-BREAK SPACE}h"


@register.filter
def share(part: float | None) -> str:
    return NOTHING if part is None else f"{part:.1%}" if 0 < part < 0.1 else f"{part:.0%}"


@register.filter
def figure(number: float | None, unit: str) -> str:
    return {"count": compact, "seconds": seconds, "share": share}[unit](number) if number is not None else NOTHING


@register.filter
def percent_of(part: float, whole: float | None) -> str:
    """For a bar's width."""
    return f"{min(100 * part / whole, 100) if whole else 0:.2f}%"


@register.filter
def until(start: datetime | None, end: datetime | None) -> str:
    return seconds((end - start).total_seconds()) if start and end else NOTHING


@register.filter
def moment(at: datetime | None) -> str:
    if at is None:
        return NOTHING
    shown = f"{at:%b} {at.day}, {at:%H:%M:%S}" if at.year == timezone.now().year else f"{at:%b} {at.day}, {at:%Y}"
    return format_html(
        '<time datetime="{0}" title="{1} UTC">{2}</time>', at.isoformat(), f"{at:%Y-%m-%d %H:%M:%S}", shown
    )


@register.filter
def badge(state: str) -> str:
    tone = next((tone for tone, states in TONES.items() if state in states), "plain")
    return format_html('<span class="c-badge c-{}">{}</span>', tone, str(state).replace("_", " "))


@register.filter
def route(name: str) -> str:
    return ROUTES.get(name, name)


@register.filter
def modalities(limits: dict[str, int]) -> str:
    names = {"image": "pictures", "video": "clips"}
    return ", ".join(["Text", *(names.get(name, name) for name, most in limits.items() if most)])


@register.filter
def rate_limits(key: ApiKey) -> list[str]:
    limits = {
        "requests a minute": key.requests_per_minute,
        "tokens a minute": key.tokens_per_minute,
        "at once": key.concurrent_requests,
    }
    return [f"{compact(most)} {what}" for what, most in limits.items() if most]


@register.simple_tag
def icon(name: Any) -> str:
    return format_html('<span class="material-symbols-outlined c-icon" aria-hidden="true" data-icon="{}"></span>', name)
