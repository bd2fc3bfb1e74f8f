"""A node's report of its cores and memory."""

import time
from datetime import timedelta

import psutil
from django.utils import timezone

from inference_site.registry.nodes import REPORT_SECONDS, Memory, Node
from workers.cards import usable_cards

FORGOTTEN_AFTER = timedelta(hours=1)


def memories() -> list[Memory]:
    """RAM first."""
    ram = psutil.virtual_memory()
    cards = [Memory(f"GPU {card.index}", card.total_bytes, card.free_bytes, card.uuid) for card in usable_cards()]
    return [Memory("RAM", ram.total, ram.available), *cards]


class Census:
    def __init__(self, node: str) -> None:
        self._node = node
        self._next_report = 0.0

    def report(self) -> None:
        if time.monotonic() < self._next_report:
            return
        self._next_report = time.monotonic() + REPORT_SECONDS
        facts = {"cores": psutil.cpu_count() or 1, "memories": memories(), "heard_at": timezone.now()}
        if not Node.objects.filter(name=self._node).update(**facts):
            Node.objects.filter(heard_at__lt=timezone.now() - FORGOTTEN_AFTER).delete()
            Node.objects.create(name=self._node, **facts)
