"""Opens a checkpoint on this machine, and its weights, whether it is in transformers' format or GGUF."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from engine.checkpoints.checkpoint import ADAPTER_CONFIG, WEIGHTS, WEIGHTS_INDEX, Checkpoint
from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.gguf.names import choose, models_among, parts_of
from engine.checkpoints.gguf.weights import GgufWeights
from engine.checkpoints.quantized.config import read_quantization
from engine.checkpoints.quantized.weights import QuantizedWeights
from engine.checkpoints.weights import StoredWeights
from engine.types.errors import UnsupportedModel
from engine.types.info import ModelInfo

FileWeights = StoredWeights | GgufWeights


def local_checkpoint(model: str) -> Checkpoint | None:
    """Returns the checkpoint that a folder, a GGUF file or FOLDER:QUANT names, and None if there is no such path.

    Raises `LoadError` if that leaves a choice among GGUF files open.
    """
    if os.path.isfile(path := _expanded(model)):  # noqa: PTH113 (`Path` raises for a name that is too long)
        refuse_adapter(model, [path.name.replace("adapter_model.safetensors", ADAPTER_CONFIG)])
        folder = path.parent.resolve()  # the file may be a link, and only its own name tells of the other parts
        return GgufCheckpoint(folder, file=parts_of(path.name)[0])
    for place, wanted in ((model, ""), model.rpartition(":")[::2]):
        if place and os.path.isdir(folder := _expanded(place)):  # noqa: PTH112
            folder = folder.resolve()
            file = choose_gguf(place, names := files_in(folder), wanted)
            if not file:
                refuse_adapter(place, names)
            return GgufCheckpoint(folder, file=file) if file else Checkpoint(folder)
    return None


def refuse_adapter(place: str, names: Collection[str]) -> None:
    """Raises `UnsupportedModel` if these are the files of an adapter, with no model's weights beside them."""
    if ADAPTER_CONFIG in names and WEIGHTS not in names and WEIGHTS_INDEX not in names:
        raise UnsupportedModel(
            f"{place} is an adapter, not a whole model. Serve its base model, and add it to that as a LoRA adapter: "
            "in the console, with --lora-modules NAME=PATH, or offline with lora_request."
        )


def files_in(folder: Path) -> list[str]:
    """Returns the names of the files in a folder, and of the GGUF files one level down."""
    paths = (*folder.glob("*"), *folder.glob("[!.]*/*.gguf"))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]  # noqa: PTH113


def choose_gguf(place: str, names: Iterable[str], wanted: str) -> str | None:
    """Returns the GGUF file to load among these. With nothing `wanted`, safetensors come first, and it is None."""
    names = list(names)
    if wanted or (WEIGHTS not in names and WEIGHTS_INDEX not in names and models_among(names)):
        return choose(place, names, wanted)
    return None


def checkpoint_of(info: ModelInfo) -> Checkpoint:
    """Returns a loaded model's checkpoint, as its engine read it."""
    folder, tokenizer_folder = Path(info.folder), Path(info.tokenizer_folder) if info.tokenizer_folder else None
    if info.gguf_file:
        return GgufCheckpoint(folder, info.revision, tokenizer_folder, info.hf_overrides, file=info.gguf_file)
    return Checkpoint(folder, info.revision, tokenizer_folder, info.hf_overrides)


def weight_format(checkpoint: Checkpoint) -> str:
    """Returns how a checkpoint's weights are stored, as operators see it."""
    if isinstance(checkpoint, GgufCheckpoint):
        return f"GGUF {checkpoint.quant}"
    return str(read_quantization(checkpoint) or "safetensors")


def open_weights(checkpoint: Checkpoint, other_prefixes: Collection[tuple[str, str]] = ()) -> FileWeights:
    """Reads the headers of a checkpoint's weights. Raises `LoadError` if they are missing or damaged."""
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufWeights(checkpoint)
    return open_safetensors(checkpoint, other_prefixes)


def open_safetensors(
    checkpoint: Checkpoint, other_prefixes: Collection[tuple[str, str]] = (), module_files: Collection[str] = ()
) -> StoredWeights:
    """Reads the headers of safetensors files, quantized or not. `StoredWeights` explains the arguments."""
    if quantization := read_quantization(checkpoint):
        return QuantizedWeights(checkpoint, quantization, other_prefixes, module_files)
    return StoredWeights(checkpoint, other_prefixes, module_files)


def check_weights(model: str) -> None:
    """Raises `LoadError` if a model is on this machine, and a file of its weights is missing or cut short."""
    if isinstance(checkpoint := local_checkpoint(model), GgufCheckpoint):
        GgufWeights(checkpoint)
    elif checkpoint:
        StoredWeights(checkpoint)  # which reads no config, since the model's overrides aren't known here


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path` raises for an unknown user)
