"""Judges whether a model keeps its answers in a 16-bit dtype, against its logits in float32.

The measure is the share of the next token's probability that goes to other tokens (total variation), in the median
row. In bfloat16 that is about 3% for SmolLM2, 7% for GPT-2 and 40% for Pythia-160m, whose logits are near 800.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.types.errors import PrecisionError

DEFAULT_LIMIT = 0.04
LOOSE_LIMIT = 0.2  # for a dtype that the user chose, or that the model was made for


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A model's logits in float32, and what decides how far a 16-bit dtype may drift from them."""

    logits: list[Tensor]  # in float32, for each of the probe's tries
    dtype: torch.dtype  # the one being judged
    stored_dtype: torch.dtype
    is_default: bool

    @property
    def limit(self) -> float:
        """The most drift that is allowed.

        Float16 weights are no sign that a model was made for float16: most were trained beside float32 ones.
        """
        made_for_it = self.dtype == self.stored_dtype == torch.bfloat16
        return DEFAULT_LIMIT if self.is_default and not made_for_it else LOOSE_LIMIT

    def refusal(self, drift: float) -> PrecisionError:
        """Returns the error for too much drift, with the dtype to try next unless the user chose this one."""
        name = str(self.dtype).removeprefix("torch.")
        fault = f"its next-token probabilities are {drift:.0%} off those in float32" if drift < 1 else "it overflows"
        if self.limit == DEFAULT_LIMIT:
            fault += f" (the limit is {DEFAULT_LIMIT:.0%}, or {LOOSE_LIMIT:.0%} if dtype is set)"
        advice = "" if self.is_default else " Leave dtype at auto, or set it to float32."
        error = PrecisionError(f"This model needs more precision than {name} has: {fault}.{advice}")
        if self.is_default:
            # A model that was made for bfloat16 may overflow float16 on text that the probe doesn't try.
            error.retry_as = "float16" if self.dtype == torch.bfloat16 != self.stored_dtype else "float32"
        return error


def drift(logits: Tensor, expected: Tensor) -> float:
    """Returns the median row's total variation, from 0 to 1. It is 1 if any row has overflowed."""
    moved = (logits.softmax(1) - expected.softmax(1)).abs().sum(1) / 2
    return float(moved.median().nan_to_num(1))
