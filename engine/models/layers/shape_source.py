"""Notes the tensors that a `Loader` asks for, so that a model can be measured without its weights or torch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from engine.checkpoints.weights import Shapes
from engine.models.layers.rounding import Role
from engine.models.layers.shard import UNCUT, Cut


class ShapeSource:
    """Stands in for a `DeviceSource`: it notes in `shapes` what is asked for, and reads nothing.

    What is built from it holds None for each tensor, so it can be measured but not run.
    """

    kernels: Any = None

    def __init__(self, stored: Shapes | None = None) -> None:
        self.stored = stored or {}  # the checkpoint's own shapes, if its weights are at hand
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.roles: dict[str, Role] = {}  # of the matrices among them
        self.held: dict[str, float] = {}  # how much of each matrix is kept, unless that is just all of it

    def read(self, name: str, shape: tuple[int, ...]) -> Any:
        self.shapes[name] = shape

    read_as_stored = read

    def read_weight(self, name: str, shape: tuple[int, ...], role: Role, cut: Cut = UNCUT) -> Any:
        self.read_joined({name: shape}, role, cut)

    def read_joined(self, shapes: Shapes, role: Role, cut: Cut) -> Any:
        for name, shape in shapes.items():
            self.shapes[name], self.roles[name] = shape, role
            if cut.rows is not None:
                self.held[name] = self.held.get(name, 0) + len(cut.rows) / sum(one[0] for one in shapes.values())
            elif cut.columns:
                self.held[name] = cut.columns.size / cut.columns.whole

    def input_order(self, name: str) -> Any:
        return None

    def place(self, tensor: Any) -> Any:
        return tensor

    def place_float32(self, make: Callable[[], Any]) -> Any:
        return None

    def pack(self, weights: list[Any], biases: Sequence[Any], role: Role) -> Any:
        return None

    def pack_experts(self, name: str, experts: Iterable[Any], count: int, role: Role) -> Any:
        list(experts)
