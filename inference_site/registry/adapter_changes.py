"""Checks and saves adapters. The nodes that run its base read an adapter's files before it is saved."""

import time

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction

from engine.types import LoraAdapter
from inference_site.registry.adapters import Adapter, AdapterSource
from inference_site.registry.aliases import Alias
from inference_site.registry.change_checks import POLL_SECONDS, best_node_for
from inference_site.registry.models import ServedModel, absolute_source
from inference_site.registry.nodes import Check, Node

MAX_ADAPTERS = 4096
MAX_CHECKING_NODES = 8


class AdapterCheck:
    """The nodes' check of one adapter, at the newest commit of its revision, and the wait for their answers."""

    def __init__(self, adapter: Adapter) -> None:
        running = adapter.model.replicas.live().values("node")
        nodes = Node.objects.up().filter(name__in=running).values_list("name", flat=True)[:MAX_CHECKING_NODES]
        config = adapter.model.engine_config()
        asked = AdapterSource(adapter.name, adapter.source, adapter.revision or None)
        self._checks = [
            Check.ask(config, node, adapter=asked) for node in list(nodes) or [best_node_for(adapter.model)]
        ]

    def is_pending(self) -> bool:
        """Polls the checks, and tells whether to keep waiting for them."""
        return not all(check.poll().done for check in self._checks)

    def wait(self) -> "AdapterCheck":
        while self.is_pending():
            time.sleep(POLL_SECONDS)
        return self

    @property
    def is_answered(self) -> bool:
        """Whether nodes have judged the adapter. If not, the problem is no fault of its own."""
        return all(check.node for check in self._checks)

    @property
    def problem(self) -> str:
        """Why it can't be served, if it can't."""
        failed = [check for check in self._checks if check.problem]
        if failed and failed[0].node and len(failed) < len(self._checks):
            return f"On {failed[0].node}: {failed[0].problem}"
        if failed:
            return failed[0].problem
        differ = len({check.found_adapter.digest for check in self._checks}) > 1
        return "Its files are not the same on every node." if differ else ""

    @property
    def found(self) -> LoraAdapter:
        return self._checks[0].found_adapter


def clean_adapter(adapter: Adapter) -> None:
    """Raises `ValidationError` unless a new or edited adapter may be saved. A folder's path is made absolute."""
    for field in ("name", "source", "revision"):
        if not getattr(adapter, field).isprintable():
            raise ValidationError({field: f"{field} must be printable text."})
    adapter.source = absolute_source(adapter.source)  # workers may run from elsewhere
    adapter.clean_fields(exclude=["found", "failed_at"])
    name, others = adapter.name, Adapter.objects.exclude(pk=adapter.pk)
    if others.filter(name=name).exists():
        raise ValidationError({"name": f"{name} is already the name of an adapter."})
    if any(name in model.names for model in ServedModel.objects.all()):
        raise ValidationError({"name": f"{name} is already a name of a model."})
    if Alias.objects.filter(name=name).exists():
        raise ValidationError({"name": f"{name} is already the name of an alias."})
    if others.count() >= MAX_ADAPTERS:
        raise ValidationError({"name": f"{MAX_ADAPTERS} adapters are registered, which is the most. Remove one first."})


def save_adapter(adapter: Adapter, found: LoraAdapter | None) -> None:
    """Saves an adapter with what its check has found. Raises `ValidationError` if things have changed meanwhile."""
    adapter.accept(found)
    try:
        with transaction.atomic():
            if adapter.pk and not Adapter.objects.filter(pk=adapter.pk).select_for_update().exists():
                raise ValidationError({"name": f"{adapter.name} was removed while it was being checked."})
            clean_adapter(adapter)
            adapter.save()
    except IntegrityError:
        raise ValidationError({"name": f"{adapter.name} was added, or its base removed, at the same moment."}) from None


def choose_base(given: str | None, param: str) -> ServedModel:
    """Returns the model of this name or source, or with none the only one that generates. Raises `ValidationError`."""
    models = list(ServedModel.objects.all())
    if given:
        fitting = [one for one in models if given in one.names] or [one for one in models if given == one.source]
    else:
        fitting = [one for one in models if one.enabled and not _is_pooled(one)]
    if len(fitting) != 1:
        reason = f"{given[:200]!r} names {len(fitting)}" if given else f"{len(fitting)} generate text"
        raise ValidationError({param: f"{param} must name one of the registered models, and {reason}."})
    return fitting[0]


def _is_pooled(model: ServedModel) -> bool:
    return (info := model.known_info()) is not None and info.task != "generate"
