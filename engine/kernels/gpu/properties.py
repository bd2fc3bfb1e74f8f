"""The facts about a GPU that decide the kernels' grids and tiles, among them the tile sizes that were timed on it.

`python -m engine.bench gpu --tune` writes those to `TUNED_FILE`, under the GPU's name. Each entry is named after one
use of a kernel, and lists the fields in which its tiling differs from the usual one.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from engine.types.errors import LoadError

TUNED_FILE = Path(__file__).with_name("tuned.json")
_LAUNCH = {"warps": (2, 4, 8), "stages": (2, 3, 4, 5)}
_PROGRAMS = {"per_processor": (1, 2, 3, 4, 6, 8, 12, 16)}
# The values that each kernel is right with, by the first word of an entry's name.
TUNABLE: dict[str, dict[str, tuple[int, ...]]] = {
    "attention": {"positions": (16, 32, 64, 128), **_LAUNCH, **_PROGRAMS, "rows": (16, 32, 64, 128)},
    "product": {"outputs": (32, 64, 128), **_LAUNCH, **_PROGRAMS, "fewest_strips": (2, 4, 8)},
    "experts": {"outputs": (32, 64, 128), **_LAUNCH},
}

Tiles = Mapping[str, Mapping[str, int]]
Tiling = TypeVar("Tiling")


@dataclass(frozen=True)
class GpuProperties:
    """One kind of GPU."""

    processors: int
    generation: int  # the major compute capability: 8 is Ampere and Ada, 9 is Hopper
    tiles: Tiles = field(default_factory=dict)

    @classmethod
    def of(cls, device: torch.device) -> "GpuProperties":
        card = torch.cuda.get_device_properties(device)
        return cls(card.multi_processor_count, card.major, read_tuned(TUNED_FILE).get(card.name, {}))

    def tuned(self, name: str, usual: Tiling) -> Tiling:
        """Returns the tiling of this name, which is a dataclass, with any changes that were quicker on this GPU."""
        return replace(usual, **self.tiles[name]) if name in self.tiles else usual  # type: ignore[type-var]


def read_tuned(file: Path) -> dict[str, Tiles]:
    """Returns each GPU's tuned tiles, or none if there is no such file. Raises `LoadError` if it is damaged."""
    try:
        cards: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {}
        for name, changes in (entry for tiles in cards.values() for entry in tiles.items()):
            for key, value in changes.items():
                if type(value) is not int or value not in TUNABLE.get(name.split()[0], {}).get(key, ()):
                    raise ValueError(f"{key} can't be {value!r} in {name!r}")
    except (OSError, ValueError, AttributeError, IndexError) as error:
        raise LoadError(f"The tuned tile sizes in {file} can't be used: {error}. Delete the file.") from error
    return cards


def write_tuned(file: Path, card: str, name: str, changes: Mapping[str, int]) -> None:
    """Replaces one entry of one GPU. An engine that starts meanwhile reads the old file or the new."""
    cards = read_tuned(file)
    cards[card] = {key: entry for key, entry in {**cards.get(card, {}), name: changes}.items() if entry}
    (new := file.with_suffix(".new")).write_text(json.dumps(cards, indent=2, sort_keys=True) + "\n")
    new.replace(file)
