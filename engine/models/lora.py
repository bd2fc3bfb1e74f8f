"""Matches an adapter's tensors to a decoder's projections. Needs no torch, so a node can check an adapter."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from engine.checkpoints.lora.config import MERGE, LoraConfig
from engine.checkpoints.lora.tensors import StoredUpdate, read_updates
from engine.checkpoints.weights import Shapes, some_names
from engine.models.families.family import Names
from engine.types.errors import UnsupportedModel

NESTED_BODIES = ("model.language_model.", "language_model.model.", "model.")  # as transformers' versions name it
OTHER_MODULES = {  # what modules that take no adapter are called, by a pattern of their names
    r"vis(ion|ual)|audio|vpm|resampler|projector|connector|merger": "a vision or audio tower",
    r"experts": "experts",
    r"lm_head|embed": "the head or the embeddings",
}


class AdapterReader:
    """Reads an adapter's updates for a decoder whose projections have these `shapes`. Raises `LoadError`."""

    def __init__(self, folder: Path, shapes: Shapes, names: Names) -> None:
        self.config = LoraConfig(folder)
        self._folder, self._shapes = folder, shapes
        self._prefixes = [("", ""), *names.other_prefixes, *((one, f"{names.body}.") for one in NESTED_BODIES)]
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        """The digest of all that `updates` has yielded."""
        return self._hash.hexdigest()

    def updates(self) -> Iterator[StoredUpdate]:
        """Yields the updates, under the decoder's names for their modules.

        Training on text leaves B at zero in a tower that `target_modules` happened to match. Such an update is skipped.
        """
        seen, unknown = set(), []
        for stored in read_updates(self._folder, self.config):
            if (module := self._respell(stored.module)) is None:
                unknown += [] if stored.b.is_zero else [stored.module[:200]]
                continue
            if stored.shape != self._shapes[module]:
                shapes = f"the shape {stored.shape}, and this model's has {self._shapes[module]}"
                raise self._other_base(f"its {stored.module} is for a weight of {shapes}")
            if module in seen:
                raise UnsupportedModel(f"The adapter has two updates for {module}.")
            seen.add(module)
            self._hash.update(repr((module, stored.rank, stored.scale, stored.a.dtype, stored.b.dtype)).encode())
            self._hash.update(stored.a.bits.data)
            self._hash.update(stored.b.bits.data)
            yield replace(stored, module=module)
        for pattern, kind in OTHER_MODULES.items():
            if found := [name for name in unknown if re.search(pattern, name)]:
                raise UnsupportedModel(
                    f"The adapter changes {kind}, which is not supported: {some_names(found)}. {MERGE}"
                )
        if unknown or not seen:
            raise self._other_base(f"this model lacks {some_names(unknown) or 'all of its modules'}")

    def _respell(self, module: str) -> str | None:
        spellings = (ours + module.removeprefix(other) for other, ours in self._prefixes if module.startswith(other))
        return next((name for name in spellings if name in self._shapes), None)

    def _other_base(self, reason: str) -> UnsupportedModel:
        named = f" Its config names {self.config.trained_on}." if self.config.trained_on else ""
        return UnsupportedModel(f"The adapter is for another base model: {reason}.{named}")
