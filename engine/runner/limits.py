"""How large a step can be. Needs no torch, so the memory estimate counts the same rows as the runner allocates."""

from dataclasses import dataclass

FEWEST_LOGIT_ROWS = 16  # for draft tokens, and for scoring a prompt, when there are few sequences


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    """The bounds that a runner's buffers and the scheduler share."""

    token_budget: int
    max_sequences: int  # at most the budget
    context: int
    unsplit: int = 0  # the most tokens that must run together. A step may pass its budget by so many


def logit_rows(max_sequences: int) -> int:
    """Returns how many rows of logits a runner keeps."""
    return max(max_sequences, FEWEST_LOGIT_ROWS)
