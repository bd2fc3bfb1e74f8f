"""An engine's settings, under vLLM's names. An `EngineConfig` that exists is valid.

Each setting is declared once, as a field of `EngineConfig`. Its validation follows from that declaration, and so do its
flag, API field, form field and storage in the service, which reads `SETTINGS`.
"""

import ast
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from engine.types.checks import Validator
from engine.types.errors import InvalidConfig
from engine.types.lora import MAX_LORA_RANK, MAX_LORAS
from engine.types.overrides import check_generation_overrides, check_object, check_template_kwargs
from engine.types.params import ALL_LOGPROBS, MAX_LOGPROBS
from engine.types.pooler_config import PoolerConfig
from engine.types.speculation import MAX_SEQUENCES, Speculation

DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
DEVICES = ("auto", "cpu", "cuda")
KV_CACHE_DTYPES = {name: name for name in ("auto", "float16", "bfloat16", "fp8", "fp8_e5m2")} | {"fp8_e4m3": "fp8"}
FP8_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}  # as torch names them
ROUNDINGS = ("int8", "int4")
QUANTIZATIONS = (*ROUNDINGS, "awq", "gptq", "compressed-tensors", "fp8", "mxfp4", "gguf")  # the rest name a format
MAX_RANKS = 16
TASKS = ("auto", "generate", "embed", "embedding", "classify", "score")
SHARED_WITH_A_DRAFT = ("dtype", "device", "kv_cache_dtype", "kv_cache_memory_bytes", "download_dir", "kernels")

_check = Validator(InvalidConfig)


def is_jinja(text: Any) -> bool:
    return isinstance(text, str) and ("{{" in text or "{%" in text)


def read_template(given: str | os.PathLike[str]) -> str:
    """Returns a chat template's Jinja source, given either that source or the path of a file that holds it."""
    if is_jinja(given):
        return str(given)
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidConfig(f"chat_template is neither Jinja nor a UTF-8 file: {error}", "chat_template") from error


def _check_jinja(template: Any) -> None:
    if not is_jinja(template):
        _check.refuse("chat_template", template, "a Jinja template")


def _check_capture_sizes(sizes: Any) -> None:
    if not isinstance(sizes, Sequence):
        _check.refuse("cudagraph_capture_sizes", sizes, "a list of batch sizes")
    for size in sizes:
        _check.integer("cudagraph_capture_sizes", size, 1, MAX_SEQUENCES)


def _check_media(limits: Any) -> None:
    if not isinstance(limits, Mapping):
        _check.refuse("limit_mm_per_prompt", limits, 'an object such as {"image": 1}')
    for modality, count in limits.items():
        if modality not in ("image", "video", "audio"):  # vLLM scripts turn audio off, and no model takes it
            _check.refuse("limit_mm_per_prompt", modality, 'keyed by "image" and "video"')
        _check.integer("limit_mm_per_prompt", count, 0, 1024)


def _check_seed(seed: Any) -> None:
    _check.integer("seed", seed, -(2**63), 2**63 - 1)


def _check_max_logprobs(count: Any) -> None:
    _check.integer("max_logprobs", count, ALL_LOGPROBS, MAX_LOGPROBS)


class FormSection(StrEnum):
    """A part of the console's form for a model, by its title. Within one, settings keep their declared order."""

    MAIN = ""
    MEMORY = "Memory"
    SPEED = "Speed"
    LORA = "LoRA adapters"
    POOLING = "Embeddings and reranking"
    FILES = "In place of the checkpoint's own"
    OTHER = "Prompts and troubleshooting"


MAIN, MEMORY, SPEED, LORA, POOLING, FILES, OTHER = FormSection


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One setting's declaration. The first four fields are read from `EngineConfig`. `setting` takes the rest."""

    name: str
    kind: type  # bool, int, float, str, Mapping or Sequence
    default: Any
    help: str  # for the flag and the form alike
    section: FormSection | None  # None is for a setting that the service doesn't store, show or pass on
    label: str | None = None  # in the form; by default, its name
    has_flag: bool = True
    choices: Collection[str] = ()  # a mapping gives the usual spelling of each
    most: int = 2**31  # a number must be above 0, and at most this
    check: Callable[[Any], object] | None = None  # raises `InvalidConfig`, for what choices or a bound can't express
    read_file: Callable[[str], str] | None = None  # for text of many lines, whose flag may name a file instead
    changes_answers: bool = False  # whether it is part of the model's fingerprint
    changes_answers_if_set: bool = False  # the same, but left out at its default, so that older fingerprints stand

    def validate(self, value: Any) -> None:
        """Raises `InvalidConfig` unless the setting may have this value. None is allowed where it is the default."""
        if value is None and self.default is None:
            return
        if self.check:
            self.check(value)
        elif self.choices:
            _check.choice(self.name, value, self.choices)
        elif self.kind is bool:
            _check.boolean(self.name, value)
        elif self.kind is int:
            _check.integer(self.name, value, 1, self.most)
        elif self.kind is float:
            _check.number(self.name, value, 0, self.most, above_low=True)
        elif self.kind is Mapping:
            check_object(self.name, value)
        elif not (isinstance(value, str) and value.isprintable()):
            _check.refuse(self.name, value, "printable text")

    def usual_spelling(self, value: Any) -> Any:
        return self.choices[value] if isinstance(self.choices, Mapping) else value


def setting(default: Any, section: FormSection | None, **options: Any) -> Any:
    """Declares a field of `EngineConfig`, with options of `Setting`. As in vLLM, the docstring below it is its help."""
    return field(default=default, metadata={"section": section, **options})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Which model an engine loads, and how. None leaves a setting to the engine, which picks by model and device."""

    model: str  # a hub id, a folder or a GGUF file. REPO:Q4_K_M chooses among the GGUF files of the first two
    revision: str | None = setting(None, MAIN)
    """A branch, tag or commit on the hub. The default is main."""

    max_model_len: int | None = setting(None, MEMORY, label="context length", most=2**24)
    """Tokens of prompt and answer together. The default is the model's own, or the longest that fits."""
    dtype: str = setting("auto", MEMORY, choices=DTYPES, changes_answers=True)
    """How weights are kept. “auto” is as the checkpoint has them."""
    quantization: str | None = setting(None, MEMORY, choices=QUANTIZATIONS, changes_answers=True)
    """“int8” and “int4” round the weights: less memory, faster tokens, other logprobs. The rest only name a format."""
    device: str = setting("auto", MEMORY, choices=DEVICES)
    """“auto” is a GPU when there is one."""
    kv_cache_memory_bytes: int | None = setting(None, MEMORY, label="KV cache bytes", most=2**42)
    """The KV cache's size, which must hold one whole context. The default depends on the free memory."""
    kv_cache_dtype: str = setting("auto", MEMORY, label="KV cache dtype", choices=KV_CACHE_DTYPES, changes_answers=True)
    """“fp8” on a GPU, or “float16” on a CPU, holds twice the tokens, with other logprobs."""
    gpu_memory_utilization: float | None = setting(None, MEMORY, label="GPU memory share", most=1)
    """The share of one GPU's memory that it may use, up to 1. The default depends on the model's size."""
    tensor_parallel_size: int = setting(1, MEMORY, most=MAX_RANKS, changes_answers_if_set=True)
    """Split the model over this many GPUs of one machine, or processes on a CPU. The default is 1."""

    max_num_seqs: int | None = setting(None, SPEED, label="sequences at once", most=MAX_SEQUENCES)
    """Running more sequences at once serves more callers, each more slowly. The default is 64, or 256 on a GPU."""
    max_num_batched_tokens: int | None = setting(None, SPEED, label="tokens per step", most=2**17)
    """Fewer tokens in a step keep streams smooth while prompts are read. The default depends on the device."""
    enable_prefix_caching: bool = setting(True, SPEED, label="prefix caching")
    """Reuse the computed start of a key's earlier prompts. On by default."""
    speculative_config: Mapping[str, Any] | None = setting(None, SPEED, label="speculation", check=Speculation.read)
    """Speeds up a few callers: {"model": "a small draft model"}, or for answers that quote, {"method": "ngram"}."""

    enable_lora: bool = setting(False, LORA, label="memory for adapters")
    """Set memory aside for LoRA adapters as the model loads. Otherwise they take free memory when first used."""
    max_loras: int | None = setting(None, LORA, label="adapters at once", most=MAX_LORAS)
    """The most adapters in one step. Others wait for their turn. The default is 8."""
    max_lora_rank: int | None = setting(None, LORA, label="highest rank", most=MAX_LORA_RANK)
    """An adapter of a higher rank is refused. By default memory is set aside for 16, and any up to 512 is taken."""
    max_cpu_loras: int | None = setting(None, LORA, label="adapters kept in RAM", most=2**16)
    """Adapters that stay in RAM after they are read. By default one that lost its turn is read from its files again."""

    truncate_inputs: bool = setting(False, POOLING, changes_answers_if_set=True)
    """Cut an input that is over the window, as if its request had asked. By default it is refused."""
    runner: str | None = setting(None, POOLING, choices=("auto", "generate", "pooling"))
    """Whether it generates text, or is pooled into vectors or scores. By default the checkpoint tells."""
    convert: str | None = setting(None, POOLING, choices=("auto", "none", "embed", "classify"))
    """Use a checkpoint that was saved for another task as an embedder, or as a reranker or classifier."""
    task: str | None = setting(None, POOLING, choices=TASKS)
    """An older spelling of runner and convert together."""
    pooler_config: Mapping[str, Any] | None = setting(
        None, POOLING, label="pooler", check=PoolerConfig.read, changes_answers_if_set=True
    )
    """In place of the checkpoint's own pooling, as in {"pooling_type": "CLS", "use_activation": true}."""

    tokenizer: str | None = setting(None, FILES)
    """A hub id or a folder, whose tokenizer and chat template are used."""
    tokenizer_revision: str | None = setting(None, FILES)
    """The tokenizer's branch, tag or commit on the hub."""
    hf_overrides: Mapping[str, Any] | None = setting(None, FILES, label="config overrides", changes_answers_if_set=True)
    """Changes to config.json, as in {"max_position_embeddings": 8192}."""
    generation_config: str | None = setting(None, FILES)
    """Where default sampling comes from: “auto” is the checkpoint, “vllm” is neutral, or a folder or hub id."""
    override_generation_config: Mapping[str, Any] | None = setting(
        None, FILES, label="generation overrides", check=check_generation_overrides
    )
    """Changes to that, as in {"temperature": 0.5}. Here max_new_tokens is the most that any answer may have."""

    chat_template: str | None = setting(None, OTHER, check=_check_jinja, read_file=read_template, changes_answers=True)
    """A Jinja template, in place of the checkpoint's own."""
    default_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, OTHER, label="template variables", check=check_template_kwargs, changes_answers_if_set=True
    )
    """Defaults for a request's chat_template_kwargs, as in {"enable_thinking": false}."""
    mm_processor_kwargs: Mapping[str, Any] | None = setting(
        None, OTHER, label="media options", changes_answers_if_set=True
    )
    """Defaults for a request's mm_processor_kwargs, as in {"max_pixels": 1003520}."""
    limit_mm_per_prompt: Mapping[str, int] | None = setting(None, OTHER, label="media per prompt", check=_check_media)
    """The most pictures and clips in a prompt, as in {"image": 1, "video": 0}. The default is the model's own."""
    max_logprobs: int | None = setting(None, OTHER, label="most top logprobs", check=_check_max_logprobs)
    """The most top logprobs that a request may ask for beside a token. The default is 20, and -1 allows all."""
    seed: int | None = setting(None, OTHER, check=_check_seed)
    """Requests with no seed get theirs from this one, in the order they come. By default they get random ones."""
    download_dir: str | None = setting(None, OTHER, label="download folder")
    """Where the hub's files are kept. The default is the hub's own cache, under HF_HOME."""
    enforce_eager: bool = setting(False, OTHER)
    """Never use CUDA graphs."""
    load_format: str = setting("auto", OTHER, choices=("auto", "safetensors", "gguf", "dummy"))
    """“dummy” gives random weights, for measuring speed without a download. The others only name a format."""
    kernels: str = setting("auto", OTHER, choices=("auto", "reference"), changes_answers=True)
    """“reference” is plain torch: slow, for ruling our kernels out."""

    trust_remote_code: bool = setting(False, None)
    """Changes nothing: a checkpoint's code is never run."""
    memory_bytes: int | None = setting(None, None, has_flag=False, most=2**50)
    """All that it may take of its device's memory. A node sets this to what it has reserved."""
    cudagraph_capture_sizes: Sequence[int] | None = setting(None, None, has_flag=False, check=_check_capture_sizes)
    """The batch sizes that decode steps are padded to."""
    async_scheduling: bool | None = setting(None, None, has_flag=False)
    """Prepare a step while the one before it runs."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            _check.refuse("model", self.model, "a hub id, a folder or a GGUF file")
        for declared in SETTINGS:
            declared.validate(getattr(self, declared.name))
        if self.speculative_config is not None and self.async_scheduling:
            _check.refuse("async_scheduling", True, "off with speculative_config, whose drafts need the last token")
        self.draft_config()

    def draft_config(self) -> "EngineConfig | None":
        """Returns the settings of its draft model, if it has one. Raises `InvalidConfig` if they are wrong."""
        if self.speculative_config is None or not (own := Speculation.read(self.speculative_config).draft):
            return None
        shared = {name: getattr(self, name) for name in SHARED_WITH_A_DRAFT}
        load_format = "dummy" if self.load_format == "dummy" else "auto"
        try:
            return EngineConfig(**own, **shared, load_format=load_format, limit_mm_per_prompt={"image": 0, "video": 0})
        except InvalidConfig as error:
            raise InvalidConfig(f"speculative_config's {error}", "speculative_config") from error

    def answer_settings(self) -> dict[str, Any]:
        """Returns the settings that change a model's answers, for its fingerprint."""
        given = {one.name for one in SETTINGS if (value := getattr(self, one.name)) and value != one.default}
        counted = (one for one in SETTINGS if one.changes_answers or (one.changes_answers_if_set and one.name in given))
        settings = {one.name: one.usual_spelling(getattr(self, one.name)) for one in counted}
        return settings | {"quantization": self.rounding}

    def cache_dtype(self, *, is_gpu: bool) -> str | None:
        """Returns torch's name for the KV cache's dtype, or None for the activations'. Raises `InvalidConfig`."""
        name = KV_CACHE_DTYPES[self.kv_cache_dtype]
        if name not in ("auto", "float16") and not is_gpu and self.kernels != "reference":
            message = f"kv_cache_dtype {self.kv_cache_dtype} needs a GPU. To halve a CPU's KV cache, set it to float16."
            raise InvalidConfig(message, "kv_cache_dtype")
        return None if name == "auto" else FP8_DTYPES.get(name, name)

    @property
    def has_fp8_cache(self) -> bool:
        return KV_CACHE_DTYPES[self.kv_cache_dtype] in FP8_DTYPES

    @property
    def rounding(self) -> str | None:
        """The `quantization` setting if it rounds weights as they load, and not if it only names their format."""
        return self.quantization if self.quantization in ROUNDINGS else None

    @property
    def replaces_generation_config(self) -> bool:
        return bool(self.override_generation_config) or self.generation_config not in (None, "auto")


def _read_settings() -> Iterator[Setting]:
    """Yields each setting's declaration. Python keeps no field's docstring, so those are read from the source."""
    definition: Any = ast.parse(inspect.getsource(EngineConfig)).body[0]
    below = {line.target.id: after for line, after in pairwise(definition.body) if hasattr(line, "target")}
    for one in fields(EngineConfig):
        if one.metadata:
            hint: Any = get_args(one.type)[0] if isinstance(one.type, UnionType) else one.type
            kind, help_text = get_origin(hint) or hint, inspect.cleandoc(below[one.name].value.value)
            yield Setting(name=one.name, kind=kind, default=one.default, help=help_text, **one.metadata)


SETTINGS = tuple(_read_settings())
