"""What a model needs of one device as a few numbers, and how much of the device's free memory it takes."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MemoryNeeds:
    """The steps of a model's need for memory, from its estimate. A service stores them, and plans without the model."""

    least_bytes: int  # with which it starts at all
    modest_bytes: int  # which it gets before it, or any other model, gets more
    whole_bytes: int  # for its whole context and all its sequences
    extra_bytes: int = 0  # of KV cache beyond that, which it takes if there is plenty
    busy_bytes: int = 0  # of KV cache in place of that, with which all its sequences can run at once
    kept_bytes: int = 0  # of the device, that it leaves free rather than take those
    spared_bytes: int = 0  # that it leaves to later models if its context is shortened anyway
    gpu_limit_bytes: int | None = None  # the most of a GPU that it takes unasked. None is for the RAM

    def first_share(self, free: int) -> int:
        """Returns the bytes that the model gets whoever else wants some."""
        return min(self.modest_bytes, free)

    def full_share(self, free: int, rivals: Sequence[int] = ()) -> int:
        """Returns the bytes that the model takes. `rivals` are what others that start now lack of a whole context."""
        first, limit = self.first_share(free), self.gpu_limit_bytes
        spare, lacking = free - first, self.whole_bytes - first
        left = (spare - lacking - sum(rivals)) // (1 + len(rivals))  # once every context is whole
        if left < 0:
            size = first + _even_part(max(spare - self.spared_bytes, spare // 2), lacking, rivals)
        else:
            extra = min(self.extra_bytes, left // 4 if limit is None else left)
            size = self.whole_bytes + max(extra, min(self.busy_bytes, left - self.kept_bytes // (1 + len(rivals))))
        return size if limit is None else min(size, max(first, limit))


def _even_part(spare: int, wanted: int, rivals: Sequence[int]) -> int:
    """Returns one model's part of the spare memory. Each gets the same, except that none gets more than it wants."""
    takers = 1 + len(rivals)
    for theirs in sorted(rivals):
        if theirs < spare // takers:
            spare, takers = spare - theirs, takers - 1
    return min(wanted, spare // takers)
