"""What a node has found out about a model before loading it. The planner reads this, and so it needs no Django."""

from msgspec import Struct

from engine.types import MemoryNeeds


class Sizing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The memory that a model needs of a node's devices, or why it can't run on that node."""

    key: str  # the model's `sizing_key` when it was sized
    saved: str  # and when it had last been saved
    needs: dict[str, MemoryNeeds] = {}  # by the kind of device, for the kinds that it would run on
    advice: str = ""  # which setting would make it fit, if it didn't at the time
    problem: str = ""  # from sizing it, or from the last try to load it

    def is_current(self, key: str, saved: str) -> bool:
        """Tells whether it holds for the model as it is now. A problem lapses when the model is saved again."""
        return self.key == key and (not self.problem or self.saved == saved)
