"""The schemes by which dense weights are rounded as they load. Needs no torch, so the memory estimate can use them."""

from dataclasses import dataclass

GROUP = 32  # inputs that share an integer multiplier
BLOCK = 256  # inputs that share a float scale


@dataclass(frozen=True)
class Quantization:
    """Rounds to integers of so many bits. With `offsets`, a group's range needn't be centred on zero."""

    bits: int
    offsets: bool = False

    @property
    def bytes_per_value(self) -> float:
        return self.bits / 8 + (1 + self.offsets) * (1 / GROUP + 4 / BLOCK)


# By the value of the `quantization` setting.
SCHEMES = {None: None, "int8": Quantization(bits=8), "int4": Quantization(bits=4, offsets=True)}
