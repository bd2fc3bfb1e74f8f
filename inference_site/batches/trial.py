"""What a trial keeps on its batch. A trial's rows are copies of stored requests, which another model answers.

Neither value holds a client's text, so anyone who may see batches may see them.
"""

from msgspec import Struct, field

from inference_site.common.errors import Failure

NOT_REPLAYED = "not_replayed"  # the code of a row that is left out of every figure
DELETED = Failure(409, NOT_REPLAYED, "The original, or its media, is no longer stored.")
TOKEN_IDS = Failure(409, NOT_REPLAYED, "The original has token ids, which may mean something else to this model.")


class Trial(Struct, frozen=True, kw_only=True):
    """Which requests are replayed, and on which model."""

    candidate: str
    requests: int
    chosen: str  # how, in words
    alias_id: int | None = None  # that it was started from


class Tokens(Struct):
    """What one model used."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0


class Side(Struct):
    """The sums for the originals, or for their copies."""

    errors: int = 0
    valid: int = 0  # of the structured answers
    # These are over the pairs in which both were answered.
    cut_off: int = 0
    longest: int = 0  # in tokens
    tokens: dict[str, Tokens] = {}  # by the name of the model


class Report(Struct):
    """How the pairs of a trial that has ended compare."""

    pairs: int = 0  # in which both have been answered or have failed
    answered: int = 0  # those of them with two answers
    identical: int = 0
    structured: int = 0
    with_calls: int = 0  # on either side
    same_calls: int = 0
    left_out: int = 0
    original: Side = field(default_factory=Side)
    candidate: Side = field(default_factory=Side)
    models: dict[str, int] = {}  # how many of the originals each one had
    errors: dict[str, tuple[int, str]] = {}  # the candidate's, by code: how many, and the id of the first
    furthest: list[str] = []  # the ids of the copies that differ most from their originals, in that order

    @property
    def identical_share(self) -> float | None:
        return self.identical / self.pairs if self.pairs else None
