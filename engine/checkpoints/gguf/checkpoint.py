"""A GGUF model as a `Checkpoint`. Its small files are derived from its header, and nothing is written."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from engine.checkpoints.checkpoint import TOKENIZER_FILES, WORDPIECE_FILES, Checkpoint
from engine.checkpoints.gguf.config import read_config, read_sampling
from engine.checkpoints.gguf.contents import Contents, Remote
from engine.checkpoints.gguf.names import parts_of
from engine.checkpoints.gguf.tokenizer import read_end_ids, read_tokenizer, read_tokenizer_config
from engine.checkpoints.overrides import ROPE_KEYS, with_overrides


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """A GGUF file in a folder, with any other parts of it. What else lies in that folder is not read."""

    file: str
    remote: Remote | None = field(default=None, compare=False)  # where the files are until they are downloaded

    @cached_property
    def contents(self) -> Contents:
        return Contents(self.folder, self.file, self.remote)

    @cached_property
    def config(self) -> dict[str, Any]:
        overrides = self.overrides or {}
        config = read_config(self.contents, with_scaling=overrides.keys().isdisjoint(ROPE_KEYS))
        return with_overrides(config, overrides)

    @property
    def quant(self) -> str:
        """The name that the quantizer gave its mixture of types, such as Q4_K_M, or else the commonest type."""
        from gguf import LlamaFileType

        names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        return names.get(self.contents.get("general.file_type", int, None)) or self.contents.main_type

    @property
    def weight_files(self) -> list[str]:
        return parts_of(self.file)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_sampling(self.contents) | {"eos_token_id": read_end_ids(self.contents)}

    @property
    def has_tokenizer(self) -> bool:
        return True  # or else loading it says what to do

    def path(self, name: str) -> Path:
        """Returns where one of its small files is. Unless that is in `tokenizer_folder`, no file can have the path."""
        if self.tokenizer_folder and name in (*TOKENIZER_FILES, *WORDPIECE_FILES):
            return self.tokenizer_folder / name
        return self.folder / self.file / name

    def read_json(self, name: str) -> dict[str, Any]:
        if name == "tokenizer_config.json" and not self.tokenizer_folder:
            return read_tokenizer_config(self.contents)
        return super().read_json(name)

    def _read_tokenizer(self) -> Tokenizer:
        return super()._read_tokenizer() if self.tokenizer_folder else read_tokenizer(self.contents)
