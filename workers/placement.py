"""Gives a replica a card of its node, and a share of that card's memory.

A share is written on the replica's row before its engine starts, so replicas that start together can't both count on
the same free memory. It lapses when the replica ends.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from django.db import transaction

from engine import LoadError
from engine.sizing import GIB, USUAL_GPU_SHARE, Needs
from inference_site.registry.models import Replica
from workers.cards import Card
from workers.protocol import Load

SPARE_CACHE = 4  # beyond one context, in multiples of the weights: large models take the card, small ones share it


class Offer(NamedTuple):
    card: Card
    room: int  # bytes that no one uses or has been promised
    twins: int  # replicas of the same model that it has


@transaction.atomic
def place(replica: Replica, needs: Needs, cards: Sequence[Card]) -> Load:
    """Raises `LoadError` if the replica fits nowhere."""
    neighbours = replica.lock_neighbours()
    offers = [_offer(card, [other for other in neighbours if other.gpu == card.uuid], replica) for card in cards]
    card, size = _choose(offers, needs, replica)
    replica.reserve(card.uuid, size)
    config = replace(replica.config, device="cuda", gpu_memory_utilization=size / card.total_bytes)
    return Load(config, card.uuid)


def _offer(card: Card, tenants: Sequence[Replica], replica: Replica) -> Offer:
    promised = sum(tenant.gpu_bytes for tenant in tenants)
    not_yet_taken = sum(tenant.gpu_bytes for tenant in tenants if tenant.state in Replica.STARTING)
    room = min(card.total_bytes - promised, card.free_bytes - not_yet_taken)
    return Offer(card, max(room, 0), sum(tenant.model_id == replica.model_id for tenant in tenants))


def _choose(offers: Sequence[Offer], needs: Needs, replica: Replica) -> tuple[Card, int]:
    """A card that can't hold a whole context is still tried last, since the engine then says what length would fit."""
    share, whole = replica.config.gpu_memory_utilization, needs.fixed_bytes + needs.cache_bytes

    def least(offer: Offer) -> int:
        return int(share * offer.card.total_bytes) if share else needs.fixed_bytes

    if not (possible := [offer for offer in offers if offer.room >= least(offer)]):
        cards = "; ".join(
            f"GPU {offer.card.index} has {offer.room / GIB:.1f} GiB left, and it needs {least(offer) / GIB:.1f} GiB"
            for offer in offers
        )
        advice = "Lower its gpu_memory_utilization or another model's" if share else "Disable another model"
        raise LoadError(f"It fits on no GPU of this node: {cards}. {advice}, or set its device to cpu.")
    best = min(possible, key=lambda offer: (offer.room < whole, offer.twins, -offer.room))
    if share:
        return best.card, least(best)
    spare = 0 if replica.config.kv_cache_memory_bytes else SPARE_CACHE * needs.weight_bytes
    return best.card, min(whole + spare, best.room, int(USUAL_GPU_SHARE * best.card.total_bytes))
