"""The GPUs that this node may use, as the driver reports them. Asking torch would cost a CUDA context on each."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from engine.sizing import OLDEST_GPU

QUERY = ["nvidia-smi", "--query-gpu=index,uuid,compute_cap,memory.total,memory.free", "--format=csv,noheader,nounits"]
TIMEOUT_SECONDS = 60
MIB = 2**20


@dataclass(frozen=True)
class Card:
    index: int
    uuid: str
    total_bytes: int
    free_bytes: int


def usable_cards() -> list[Card]:
    try:
        report = subprocess.run(QUERY, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    cards = []
    for line in report.splitlines():
        with suppress(ValueError):  # partitioned cards and those that share the host's memory report no figures
            index, uuid, capability, total, free = (field.strip() for field in line.split(","))
            if float(capability) >= OLDEST_GPU:
                cards.append(Card(int(index), uuid, int(total) * MIB, int(free) * MIB))
    return list(filter(_is_visible, cards))


def _is_visible(card: Card) -> bool:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return True
    names = [name.strip() for name in listed.split(",")]
    return str(card.index) in names or any(name.startswith("GPU-") and card.uuid.startswith(name) for name in names)
