"""The filter with which the console's templates write a cost."""

from django import template

register = template.Library()


@register.filter
def money(amount: float) -> str:
    """Writes an amount as in 1,234.50, and one below 1 with up to six decimals, as in 0.000375."""
    if amount >= 1:
        return f"{amount:,.2f}"
    return "< 0.000001" if 0 < amount < 1e-6 else f"{amount:.6f}".rstrip("0").ljust(4, "0")
