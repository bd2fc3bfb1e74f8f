"""The schemes by which dense weights are rounded as they load. Needs no torch, so the memory estimate can use them."""

from dataclasses import dataclass

GROUP = 32  # inputs whose integer weights share a scale


@dataclass(frozen=True)
class Quantization:
    """Rounds to integers of so many bits, with a 16-bit scale for each group."""

    bits: int

    @property
    def bytes_per_value(self) -> float:
        return self.bits / 8 + 2 / GROUP


SCHEMES = {None: None, "int8": Quantization(bits=8)}  # by the value of the `quantization` setting
