"""Matches an adapter's tensors to a decoder's projections. Needs no torch, so a node can check an adapter."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from engine.checkpoints.lora.config import MERGE, LoraConfig
from engine.checkpoints.lora.tensors import StoredUpdate, read_updates
from engine.checkpoints.weights import Shapes, some_names
from engine.models.families.family import Family
from engine.types.errors import UnsupportedModel

NESTED_BODIES = ("model.language_model.", "language_model.model.", "model.")  # as transformers' versions name it
OTHER_MODULES = {  # what modules that take no adapter are called, by a pattern of their names
    r"vis(ion|ual)|audio|vpm|resampler|projector|connector|merger": "a vision or audio tower",
    r"experts": "experts",
    r"lm_head|embed": "the head or the embeddings",
}


class AdapterReader:
    """Reads an adapter's updates for a decoder whose projections have these `shapes`. Raises `LoadError`."""

    def __init__(self, folder: Path, shapes: Shapes, family: Family) -> None:
        self.config, names = LoraConfig(folder), (family.respelled or family).names
        self._folder, self._shapes, self._family = folder, shapes, family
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
            if not (parts := self._parts(stored)) and not stored.b.is_zero:
                unknown.append(stored.module[:200])
            for one in parts:
                if one.module in seen:
                    raise UnsupportedModel(f"The adapter has two updates for {one.module}.")
                seen.add(one.module)
                self._hash.update(repr((one.module, one.rank, one.scale, one.a.dtype, one.b.dtype)).encode())
                self._hash.update(one.a.bits.data)
                self._hash.update(one.b.bits.data)
                yield one
        for pattern, kind in OTHER_MODULES.items():
            if found := [name for name in unknown if re.search(pattern, name)]:
                raise UnsupportedModel(
                    f"The adapter changes {kind}, which is not supported: {some_names(found)}. {MERGE}"
                )
        if unknown or not seen:
            raise self._other_base(f"this model lacks {some_names(unknown) or 'all of its modules'}")

    def _parts(self, stored: StoredUpdate) -> list[StoredUpdate]:
        """Returns an update for each of the decoder's modules that a stored one changes, which may be none."""
        if not (
            modules := [ours for name in self._family.lora_modules(stored.module) if (ours := self._respell(name))]
        ):
            return []
        ends = list(accumulate(self._shapes[module][0] for module in modules))
        if stored.shape != (shape := (ends[-1], self._shapes[modules[0]][1])):
            shapes = f"the shape {stored.shape}, and this model's has {shape}"
            raise self._other_base(f"its {stored.module} is for a weight of {shapes}")
        parts = zip(modules, np.split(stored.b.bits, ends[:-1]), strict=True)
        return [replace(stored, module=module, b=replace(stored.b, bits=bits)) for module, bits in parts]

    def _respell(self, module: str) -> str | None:
        spellings = (ours + module.removeprefix(other) for other, ours in self._prefixes if module.startswith(other))
        return next((name for name in spellings if name in self._shapes), None)

    def _other_base(self, reason: str) -> UnsupportedModel:
        named = f" Its config names {self.config.trained_on}." if self.config.trained_on else ""
        return UnsupportedModel(f"The adapter is for another base model: {reason}.{named}")
