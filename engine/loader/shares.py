"""How much of a device's memory one model takes, so that others still find memory."""

from collections.abc import Sequence

from engine.loader.sizing import GIB, MODEST_CONTEXT, MODEST_SEQUENCES, DeviceMemory, MemoryEstimate

USUAL_GPU_SHARE = 0.9
SPARE_GPU_CACHE = 4  # beyond one context, in multiples of the weights: large models take the card, small ones share it
USUAL_CPU_CACHE_BYTES = 3 * GIB // 4
SPARED_RAM = 0.2  # of the total, left to later models by one whose context is shortened anyway


def first_share(needs: MemoryEstimate, memory: DeviceMemory) -> int:
    """The bytes that a model gets whoever else wants some. A share that its config sets may be more than is free."""
    if memory.is_gpu and (asked := needs.config.gpu_memory_utilization):
        return max(int(asked * memory.total_bytes), needs.total_bytes if needs.config.kv_cache_memory_bytes else 0)
    return min(needs.lowered(MODEST_CONTEXT, MODEST_SEQUENCES).total_bytes, memory.free_bytes)


def full_share(needs: MemoryEstimate, memory: DeviceMemory, rivals: Sequence[int] = ()) -> int:
    """The bytes that a model takes. `rivals` are what others that start now lack of a whole context."""
    first = first_share(needs, memory)
    if memory.is_gpu and needs.config.gpu_memory_utilization:
        return first
    spare, lacking = memory.free_bytes - first, needs.total_bytes - first
    left = (spare - lacking - sum(rivals)) // (1 + len(rivals))  # once every context is whole
    if left < 0:
        spare = spare if memory.is_gpu else max(spare - int(SPARED_RAM * memory.total_bytes), spare // 2)
        size = first + _even_part(spare, lacking, rivals)
    elif needs.config.kv_cache_memory_bytes:
        size = needs.total_bytes
    elif memory.is_gpu:
        size = needs.total_bytes + min(SPARE_GPU_CACHE * needs.weight_bytes, left)
    else:
        size = needs.total_bytes + min(max(USUAL_CPU_CACHE_BYTES - needs.cache_bytes, 0), left // 4)
    return min(size, max(first, int(USUAL_GPU_SHARE * memory.total_bytes))) if memory.is_gpu else size


def _even_part(spare: int, wanted: int, rivals: Sequence[int]) -> int:
    """Each gets the same, except that none gets more than it wants."""
    takers = 1 + len(rivals)
    for theirs in sorted(rivals):
        if theirs < spare // takers:
            spare, takers = spare - theirs, takers - 1
    return min(wanted, spare // takers)
