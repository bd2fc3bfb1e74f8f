"""What a model's tokens cost. A request keeps the prices that it was accepted at, so a change never reaches back."""

import math

from django.core.exceptions import ValidationError
from django.db import models
from msgspec import Struct

PRICES = ("input_price", "cached_price", "output_price")
PRICED_TOKENS = 10**6
MAX_PRICE = 10**9


class Prices(Struct, frozen=True, array_like=True):
    """The price of a million tokens of each kind, in whatever currency the operator bills in."""

    input: float
    cached: float
    output: float

    def cost(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> float:
        """Returns what these tokens cost. The cached ones are among the prompt's."""
        prompt = (prompt_tokens - cached_tokens) * self.input + cached_tokens * self.cached
        return (prompt + completion_tokens * self.output) / PRICED_TOKENS


def check_price(price: float) -> None:
    if not (math.isfinite(price) and 0 <= price <= MAX_PRICE):
        raise ValidationError(f"A price is from 0 to {MAX_PRICE:,}.")


def _price(help_text: str) -> "models.FloatField[float | None, float | None]":
    return models.FloatField(null=True, blank=True, validators=[check_price], help_text=help_text)


class ModelPrices(models.Model):
    """The part of `ServedModel` that says what its tokens cost. No engine sees it."""

    input_price = _price("Of a million prompt tokens. Empty is free.")
    cached_price = _price("Of a million prompt tokens that come from the cache. Empty is the input price.")
    output_price = _price("Of a million generated tokens, thinking included. Empty is free.")

    class Meta:
        abstract = True

    @property
    def prices(self) -> Prices | None:
        """Its prices with the defaults filled in, or None if it has none."""
        if self.input_price is self.cached_price is self.output_price is None:
            return None
        full = self.input_price or 0
        return Prices(full, full if self.cached_price is None else self.cached_price, self.output_price or 0)
