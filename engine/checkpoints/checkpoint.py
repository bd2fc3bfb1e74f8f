"""A checkpoint's folder and its small files: configs, generation defaults, tokenizer and chat template."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from engine.checkpoints.overrides import with_overrides
from engine.checkpoints.wordpiece import CLASSES, VOCABULARY, load_wordpiece
from engine.types.errors import InvalidRequest, UnsupportedModel
from engine.types.overrides import read_generation_config

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
WORDPIECE_FILES = [VOCABULARY, "added_tokens.json"]  # which stand in for a missing tokenizer.json
QUANTIZER_CONFIGS = ["quantize_config.json", "quant_config.json"]  # where GPTQ's and AWQ's tools keep their settings
MODELOPT_CONFIG = "hf_quant_config.json"
SMALL_FILES = [
    "config.json",
    *QUANTIZER_CONFIGS,
    MODELOPT_CONFIG,
    GENERATION_CONFIG,
    *TOKENIZER_FILES,
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    WEIGHTS_INDEX,
]


@dataclass(frozen=True)
class Checkpoint:
    """A folder in transformers' format. `revision` is its commit, if it came from the hub."""

    folder: Path
    revision: str | None = None
    tokenizer_folder: Path | None = None  # where its `TOKENIZER_FILES` are read instead
    overrides: Mapping[str, Any] | None = None  # of config.json

    def path(self, name: str) -> Path:
        """Returns where one of its files is."""
        is_elsewhere = name in TOKENIZER_FILES or name in WORDPIECE_FILES
        return (self.tokenizer_folder if self.tokenizer_folder and is_elsewhere else self.folder) / name

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise UnsupportedModel("The checkpoint has no config.json. It must be in transformers' format, or GGUF.")
        return with_overrides(self.read_json("config.json"), self.overrides or {})

    @property
    def weight_files(self) -> list[str]:
        """The names of the files that hold the model.

        Some repositories keep a second copy in another layout beside them.
        """
        shards = self.read_json(WEIGHTS_INDEX).get("weight_map") or {}
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise UnsupportedModel(f"The weight_map of {WEIGHTS_INDEX} must give a file's name for each tensor.")
        if (self.folder / WEIGHTS).is_file():
            return [WEIGHTS]
        named = [name for name in self.other_weight_files if (self.folder / name).is_file()]
        return sorted(set(shards.values())) or named or [WEIGHTS]

    @property
    def other_weight_files(self) -> list[str]:
        """The name that AutoGPTQ gave its file of weights, if it is said. Many were renamed since."""
        stem = self.read_json(QUANTIZER_CONFIGS[0]).get("model_file_base_name")
        return [f"{stem}.safetensors"] if isinstance(stem, str) and re.fullmatch(r"[\w.-]{1,100}", stem) else []

    @property
    def generation_config(self) -> dict[str, Any]:
        return self.read_json(GENERATION_CONFIG)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling settings that generation_config.json gives."""
        try:
            return read_generation_config(self.generation_config)
        except InvalidRequest as error:
            raise UnsupportedModel(f"{GENERATION_CONFIG}: {error}") from error

    def eos_token_ids(self, tokenizer: Tokenizer, vocab_size: int, unlisted: Iterable[str] = ()) -> tuple[int, ...]:
        """Returns the ids that end an answer, with those of the `unlisted` tokens.

        Checkpoints spread these over three files, and often name the end of a turn in only one.
        """
        ids = set(map(tokenizer.token_to_id, [self.named_tokens.get("eos_token", ""), *unlisted]))
        for source in (self.config, self.config.get("text_config") or {}, self.generation_config):
            given = source.get("eos_token_id")
            ids.update(given if isinstance(given, list) else [given])
        return tuple(sorted(i for i in ids if isinstance(i, int) and 0 <= i < vocab_size))

    @property
    def processor_config(self) -> dict[str, Any]:
        return self.read_json("processor_config.json")

    def preprocessing(self, modality: str) -> dict[str, Any]:
        """Returns the settings by which pictures or clips are prepared.

        Newer checkpoints keep both in one file, and the oldest have only the pictures'.
        """
        own = self.read_json("video_preprocessor_config.json") if modality == "video" else None
        joint = self.processor_config
        given = joint.get(f"{modality}_processor") or own or joint.get("image_processor")
        given = given or self.read_json("preprocessor_config.json")
        return {name: value for name, value in given.items() if value is not None}

    @property
    def named_tokens(self) -> dict[str, str]:
        """The texts of `bos_token`, `eos_token` and the like, as chat templates use them."""
        given = self.read_json("special_tokens_map.json") | self._tokenizer_config
        named = {name: value.get("content") if isinstance(value, dict) else value for name, value in given.items()}
        return {name: text for name, text in named.items() if name.endswith("_token") and isinstance(text, str)}

    @property
    def chat_template(self) -> str | None:
        """The source of the default chat template, from whichever of three files has it."""
        if (path := self.path("chat_template.jinja")).is_file():
            return path.read_text(encoding="utf-8-sig")
        given = self.read_json("chat_template.json").get("chat_template", self._tokenizer_config.get("chat_template"))
        if isinstance(given, list):
            return next((entry["template"] for entry in given if entry["name"] == "default"), None)
        return given

    @property
    def tokenizer_info(self) -> dict[str, Any]:
        """The tokenizer's configuration as vLLM reports it: with each token as its text, and with no file's path."""
        config = {
            name: value for name, value in self._tokenizer_config.items() if not name.endswith(("_file", "_path"))
        }
        added = {number: token["content"] for number, token in config.get("added_tokens_decoder", {}).items()}
        kind = config.get("tokenizer_class") or "PreTrainedTokenizerFast"
        return config | self.named_tokens | {"added_tokens_decoder": added, "tokenizer_class": kind}

    @property
    def has_tokenizer(self) -> bool:
        return self.path("tokenizer.json").is_file() or self._has_wordpiece

    @property
    def _has_wordpiece(self) -> bool:
        """Whether it has BERT's vocab.txt. The oldest checkpoints name no class of tokenizer."""
        if not self.path(VOCABULARY).is_file():
            return False
        named = self._tokenizer_config.get("tokenizer_class")
        return named in CLASSES if named else self.read_json("config.json").get("model_type") == "bert"

    def load_tokenizer(self) -> Tokenizer:
        """Loads the tokenizer. A checkpoint without one gets an empty one, in which every token spells nothing."""
        if not self.has_tokenizer:
            return Tokenizer(models.BPE())
        tokenizer = self._read_tokenizer()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        listed = self._tokenizer_config.get("added_tokens_decoder", {})
        for token_id in sorted(listed, key=int):  # some checkpoints list their newest tokens only here
            if tokenizer.id_to_token(int(token_id)) is None:
                tokenizer.add_tokens([AddedToken(**listed[token_id])])
        self._mark_spaces_as_configured(tokenizer)
        return tokenizer

    def _read_tokenizer(self) -> Tokenizer:
        if not (path := self.path("tokenizer.json")).is_file():
            tokenizer = load_wordpiece(self.path(VOCABULARY), self._tokenizer_config, self.named_tokens)
            added = self.read_json("added_tokens.json")
            tokenizer.add_tokens(sorted(added, key=added.__getitem__))
            return tokenizer
        try:
            return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise UnsupportedModel(f"tokenizer.json can't be read: {error}") from error

    def _mark_spaces_as_configured(self, tokenizer: Tokenizer) -> None:
        """Makes a SentencePiece tokenizer add leading spaces as its config says.

        Older conversions put a space after every control token, whatever their config asks for.
        """
        config = self._tokenizer_config
        if config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast") and tokenizer.token_to_id("▁"):
            where = (
                "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
            )
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=where, split=False)

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        return self.read_json("tokenizer_config.json")

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the object in a JSON file, and an empty one if there is no such file."""
        if not (path := self.path(name)).is_file():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise UnsupportedModel(f"{name} isn't valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise UnsupportedModel(f"{name} must hold a JSON object.")
        return content
