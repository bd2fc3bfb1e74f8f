"""How large a step can be. Needs no torch, so the memory estimate counts the same rows as the runner allocates."""

from dataclasses import dataclass

from engine.types.config import EngineConfig
from engine.types.lora import USUAL_LORA_RANK, USUAL_LORAS

FEWEST_LOGIT_ROWS = 16  # for draft tokens, and for scoring a prompt, when there are few sequences


@dataclass(frozen=True, kw_only=True)
class LoraLimits:
    """How many LoRA adapters a runner holds, and how large."""

    slots: int = USUAL_LORAS
    most_rank: int | None = None  # without one, the slots grow as adapters need
    reserved_rank: int = 0  # of the slots that are made at the start; 0 if none are
    kept: int = 0  # adapters that stay in the host's memory once they have been read

    @classmethod
    def of(cls, config: EngineConfig) -> "LoraLimits":
        return cls(
            slots=config.max_loras or USUAL_LORAS,
            most_rank=config.max_lora_rank,
            reserved_rank=(config.max_lora_rank or USUAL_LORA_RANK) if config.enable_lora else 0,
            kept=config.max_cpu_loras or 0,
        )

    def reserved_bytes(self, rank_values: int, item_bytes: int, *, is_gpu: bool) -> int:
        """Returns the memory for the slots. On a CPU that includes the adapters that are kept, and one being read."""
        return (self.slots if is_gpu else self.slots + self.kept + 1) * self.reserved_rank * rank_values * item_bytes


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    """The bounds that a runner's buffers and the scheduler share."""

    token_budget: int
    max_sequences: int  # at most the budget
    context: int
    unsplit: int = 0  # the most tokens that must run together. A step may pass its budget by so many
    lora: LoraLimits = LoraLimits()


def logit_rows(max_sequences: int) -> int:
    """Returns how many rows of logits a runner keeps."""
    return max(max_sequences, FEWEST_LOGIT_ROWS)
