"""Chooses how each of a model's matrices is rounded, for the `quantization` setting. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from engine.kernels.quantization import SCHEMES, Quantization

# What a matrix may be rounded to. The vocabulary's, with a row for each token, keep 8 bits: they lose the most at 4.
# An exact one is never rounded, because it is small and a slight error changes much, as a router's does.
Role = Literal["ordinary", "vocabulary", "exact"]


@dataclass(frozen=True)
class Rounding:
    """A value of the setting, for one model."""

    name: str | None = None
    roles: Mapping[str, Role] = field(default_factory=dict)  # of its matrices, by name

    def scheme(self, role: Role) -> Quantization | None:
        """Returns how to round a matrix."""
        return None if role == "exact" else SCHEMES["int8" if self.name and role == "vocabulary" else self.name]

    def scheme_of(self, tensor: str) -> Quantization | None:
        """Returns how the tensor of this name is rounded."""
        return self.scheme(self.roles.get(tensor, "exact"))


NO_ROUNDING = Rounding()
