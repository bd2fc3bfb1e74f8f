"""Chooses how each of a model's matrices is rounded, for the `quantization` setting. Needs no torch."""

from dataclasses import dataclass

from engine.kernels.quantization import SCHEMES, Quantization

# A few percent of a model's weights, on which every logit depends directly.
VOCABULARY_SCHEMES = SCHEMES | {"int4": Quantization(bits=6)}


@dataclass(frozen=True)
class Rounding:
    """A value of the setting, for a model with a vocabulary of this size."""

    name: str | None = None
    vocab_size: int = 0
    added_tokens: int = 0

    def scheme(self, outputs: int) -> Quantization | None:
        """Returns how to round a matrix. One with a row for each token, the embedding or the head, keeps more bits."""
        is_vocabulary = outputs in (self.vocab_size, self.vocab_size + self.added_tokens)
        return (VOCABULARY_SCHEMES if is_vocabulary else SCHEMES)[self.name]


NO_ROUNDING = Rounding()
