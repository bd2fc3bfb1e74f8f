"""The rule by which keys share a number of slots, in a model's queue or in a worker."""

from collections import Counter


def has_slot(held: Counter[int], key_id: int, slots: int) -> bool:
    """Returns whether a key may take one more slot, given how many each key holds.

    A key that is alone may fill them all. Another then still gets an equal share, on top, so that it needn't wait for
    the first one's work to end. As that work ends, the total falls back to `slots`.
    """
    keys = len(+held) + (not held[key_id])
    return held.total() < slots or held[key_id] < max(1, slots // keys)
