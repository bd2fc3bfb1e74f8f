"""What the names of GGUF files say: which are models, the quantization of each, and the parts of a split one."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from engine.types.errors import LoadError

MAX_PARTS = 1024
MAX_LISTED = 40
DRAFT_HEADS = ("mtp-", "eagle3-", "dflash-", "dspark-")  # how their names begin

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_PIECE = re.compile(r"(.*\.gguf)(\.part\d+of\d+|-split-[a-z])", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|X*[SML]|NL))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)


def parts_of(name: str) -> list[str]:
    """Returns the names of all the files of a model, in order, given that of any one. Raises `LoadError`."""
    _refuse_piece(name)
    if not (part := _PART.search(name)):
        return [name]
    if not 1 <= (count := int(part[2])) <= MAX_PARTS:
        raise LoadError(f"{name} is one of {count} parts. A model may have 1 to {MAX_PARTS}.")
    return [_PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def quant_of(name: str) -> str:
    """Returns the quantization that a file's name gives, or else its folder's, as in UD-Q4_K_XL. It may be empty."""
    found = _QUANT.findall(name.upper())
    return _usual(found[-1]) if found else ""


def models_among(names: Iterable[str]) -> list[str]:
    """Returns one file for each model among these. Where a model is there both whole and split, it is the whole one."""
    models: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        base = PurePosixPath(name).name
        if base.lower().endswith(".gguf") and not _is_companion(base.lower()):
            models.setdefault(_PART.sub("", name), name)
    return sorted(models.values())


def choose(place: str, names: Iterable[str], wanted: str) -> str:
    """Returns a file of the model that `wanted` names, by its quantization or its file's name, in any case.

    With nothing wanted, it is the only model. Raises a `LoadError` that lists the choices.
    """
    models = models_among(names := list(names))
    if not (found := [wanted] if wanted in names else _matching(models, wanted)):
        pieces = {piece[1]: name for name in sorted(names, reverse=True) if (piece := _PIECE.fullmatch(name))}
        for whole in _matching(sorted(pieces), wanted):
            _refuse_piece(pieces[whole])
        if not models:
            raise LoadError(f"{place} has no GGUF file of a model, so there is no {wanted} to choose.")
    if len(found) == 1:
        return found[0]
    counts = Counter(map(quant_of, models))
    choices = sorted(own if (own := quant_of(name)) and counts[own] == 1 else name for name in found or models)
    listed = ", ".join(choices[:MAX_LISTED]) + (f" and {more} more" if (more := len(choices[MAX_LISTED:])) else "")
    problem = f"has no {wanted}" if not found else f"has several {wanted or 'GGUF'} models"
    example = "Q4_K_M" if "Q4_K_M" in choices else choices[0]
    raise LoadError(f"{place} {problem}. Choose one, as in {place}:{example}. It has {listed}.")


def _matching(models: list[str], wanted: str) -> list[str]:
    """Returns the models that have a quantization, or else a name, or else an end of a name such as i1-Q4_K_M."""
    quant, file = _usual(wanted.upper()), wanted.lower().removesuffix(".gguf") + ".gguf"

    def ending_in(*ends: str) -> list[str]:
        return [name for name in models if any(f"/{one.lower()}".endswith(ends) for one in (name, _PART.sub("", name)))]

    return (
        [name for name in models if not wanted or quant_of(name) == quant]
        or [name for name in models if quant_of(name) == f"UD-{quant}"]
        or ending_in(f"/{file}")
        or ending_in(f".{file}", f"-{file}")
    )


def _refuse_piece(name: str) -> None:
    """Raises `LoadError` for a piece of a file that was cut at any byte, which unlike a part has no header."""
    if piece := _PIECE.fullmatch(name):
        advice = f"Join the pieces in order, as cat does, and serve the result, {PurePosixPath(piece[1]).name}."
        raise LoadError(f"{name} is a piece of a file that was cut up. {advice}")


def _is_companion(base: str) -> bool:
    """Tells whether a file is hidden, a vision tower, a draft head or an imatrix. A model may say "imatrix" too."""
    return "mmproj" in base or base.startswith((".", *DRAFT_HEADS)) or ("imatrix" in base and not quant_of(base))


def _usual(quant: str) -> str:
    return {"FP16": "F16", "FP32": "F32"}.get(quant, quant)
