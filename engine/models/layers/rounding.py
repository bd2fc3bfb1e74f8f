"""Chooses how each of a model's matrices is rounded, for the `quantization` setting. Needs no torch."""

from dataclasses import dataclass

from engine.kernels.quantization import SCHEMES, Quantization


@dataclass(frozen=True)
class Rounding:
    """A value of the setting, for a model with a vocabulary of this size."""

    name: str | None = None
    vocab_size: int = 0
    added_tokens: int = 0

    def scheme(self, outputs: int) -> Quantization | None:
        """Returns how to round a matrix.

        The embedding and the head, which have a row for each token, keep 8 bits: they lose the most at 4.
        """
        is_vocabulary = outputs in (self.vocab_size, self.vocab_size + self.added_tokens)
        return SCHEMES["int8" if self.name and is_vocabulary else self.name]


NO_ROUNDING = Rounding()
