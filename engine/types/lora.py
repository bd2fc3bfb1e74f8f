"""LoRA adapters: as a caller names one, and as an engine is given one."""

import os
from dataclasses import dataclass

from engine.types.checks import Validator
from engine.types.errors import InvalidRequest

USUAL_LORAS = 8  # adapters in one step
MAX_LORAS = 256
USUAL_LORA_RANK = 16  # that memory is set aside for
MAX_LORA_RANK = 512

_check = Validator(InvalidRequest)


@dataclass(frozen=True)
class LoRARequest:
    """vLLM's way to name an adapter. Here an adapter is known by its files' contents, so only the path matters."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a folder or a hub id
    base_model_name: str | None = None
    load_inplace: bool = False  # changed files are always read again

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            _check.refuse("lora_path", self.lora_path, "a folder or a hub id")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


@dataclass(frozen=True, kw_only=True)
class LoraAdapter:
    """An adapter whose files are on this machine, and have been checked against a base model."""

    name: str  # for messages
    folder: str
    digest: str  # of its tensors and their scales
    rank: int  # its highest
    revision: str | None = None  # the hub commit
    projections: tuple[str, ...] = ()  # the kinds that it changes, such as q_proj
    stored_bytes: int = 0
    trained_on: str = ""  # the base model that its config names
