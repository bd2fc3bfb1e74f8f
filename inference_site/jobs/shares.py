"""The rule by which owners share a number of slots, in a model's queue or in a worker."""

from collections import Counter


def owner_of(key_id: int, team_id: int | None) -> int:
    """Returns the id of whoever takes a key's turn: its team, negated, or else the key itself."""
    return -team_id if team_id else key_id


def has_slot(held: Counter[int], owner: int, slots: int) -> bool:
    """Returns whether an owner may take one more slot, given how many each holds.

    One that is alone may fill them all. Another then still gets an equal share, on top, so that it needn't wait for
    the first one's work to end. As that work ends, the total falls back to `slots`.
    """
    owners = len(+held) + (not held[owner])
    return held.total() < slots or held[owner] < max(1, slots // owners)
