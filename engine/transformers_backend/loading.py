"""Loads a checkpoint through transformers, as it is stored, and hands its weights over to our kernels."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import set_tqdm_hook

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import open_safetensors
from engine.checkpoints.quantized.weights import QuantizedWeights
from engine.checkpoints.weights import some_names
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels
from engine.models.model_config import ModelConfig
from engine.transformers_backend.meta_model import MetaModel, as_unsupported_model
from engine.transformers_backend.model import TransformersModel
from engine.transformers_backend.precision import Reference
from engine.transformers_backend.probe import probe, probe_prompts
from engine.transformers_backend.quantized import StandIns
from engine.transformers_backend.weights import Storage, finalize_parameters, transient_weights, wrap_parameters
from engine.types.config import EngineConfig
from engine.types.errors import UnsupportedModel

# Masks and angles that older releases of transformers saved.
HARMLESS = (".masked_bias", ".attn.bias", ".attention.bias", ".inv_freq")


def load_with_transformers(
    config: EngineConfig, checkpoint: Checkpoint, kernels: Kernels, narrow_to: torch.dtype | None, context: int
) -> tuple[TransformersModel, ModelConfig]:
    """Returns the probed model, and its config with the cache and state that it really keeps."""
    meta, stand_ins = MetaModel(checkpoint), None
    packs = kernels.device.type == "cpu" or config.rounding is not None
    # On a CPU, experts run one by one through our products. A GPU has transformers' grouped ones.
    options = {"attn_implementation": "eager", "trust_remote_code": False}
    options |= {"experts_implementation": "eager"} if packs else {}
    with as_unsupported_model(meta.family, "to load"):
        if config.load_format == "dummy":
            whole = meta.auto.from_config(meta.config, dtype=getattr(torch, meta.model_config.dtype), **options)
        else:
            whole, stand_ins = _read(meta, checkpoint, options)
    sizes = meta.model_config
    vocabulary = sizes.vocab_size, sizes.vocab_size + sizes.added_tokens
    storage = Storage(kernels, packs, sizes.rounding(config.rounding), vocabulary, stand_ins)
    whole.eval()
    with as_unsupported_model(meta.family, "to run"):
        reference = _reference(config, whole, meta, storage, narrow_to, context)
        _place_buffers(whole, meta, kernels)
    wrap_parameters(whole, storage, narrow_to)
    with as_unsupported_model(meta.family, "to run on packed rows"), _without_fp8(kernels):
        model = TransformersModel(whole, kernels, context)
        state_bytes = probe(model, meta.model_config.vocab_size, context, reference)
    finalize_parameters(whole)
    return model, replace(meta.model_config, cache=model.cache, state_bytes=state_bytes)


@contextmanager
def _without_fp8(kernels: Kernels) -> Iterator[None]:
    """Gives the probe a cache in the activations' dtype, since FP8's rounding would hide what it looks for."""
    asked = kernels.cache_dtype
    kernels.cache_dtype = kernels.dtype if asked.itemsize == 1 else asked
    try:
        yield
    finally:
        kernels.cache_dtype = asked


def _reference(
    config: EngineConfig, whole: Any, meta: MetaModel, storage: Storage, narrow_to: torch.dtype | None, context: int
) -> Reference | None:
    """Returns the probe's logits in float32, or None if nothing is rounded to 16 bits or the weights are random.

    It is one pass, before any weights are on the device. Rounding is the user's choice, so it is part of the reference.
    """
    stored, dtype = whole.get_input_embeddings().weight.dtype, storage.kernels.dtype
    if dtype == torch.float32 and narrow_to not in (None, stored):
        dtype = narrow_to  # a CPU rounds only the weights
    if dtype == torch.float32 or config.load_format == "dummy":
        return None
    wide = ReferenceKernels(storage.kernels.device, torch.float32)
    _place_buffers(whole, meta, wide)
    tries = probe_prompts(meta.model_config.vocab_size, context)
    prompts = [torch.tensor(prompt) for prompts in tries for prompt in prompts]
    padded = nn.utils.rnn.pad_sequence(prompts, batch_first=True)  # on the right, where no token sees it
    with transient_weights(whole, storage._replace(kernels=wide)), torch.no_grad():
        rows = iter(whole(input_ids=padded.to(wide.device), use_cache=False).logits.cpu())
    torch.cuda.empty_cache()  # or the weights would be scattered through its large blocks
    logits = [torch.cat([next(rows)[: len(prompt)] for prompt in prompts]) for prompts in tries]
    if any(one.isnan().any() for one in logits):
        raise UnsupportedModel("This model's logits are NaN even in float32.")
    is_default = config.dtype == "auto" and (config.kv_cache_dtype == "auto" or config.has_fp8_cache)
    return Reference(logits=logits, dtype=dtype, stored_dtype=stored, is_default=is_default)


def _read(meta: MetaModel, checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, StandIns | None]:
    """Loads the model with transformers, and raises `UnsupportedModel` unless its tensors match its config."""
    stored = open_safetensors(checkpoint)  # which also names a missing or damaged file
    stand_ins = StandIns(stored) if isinstance(stored, QuantizedWeights) else None
    options = options | {"dtype": getattr(torch, stored.main_dtype), "output_loading_info": True}
    options |= {"use_safetensors": True, "local_files_only": True, "ignore_mismatched_sizes": True}
    with _short_progress():
        if stand_ins:
            tensors = stand_ins.state_dict()
            whole, found = meta.model_class.from_pretrained(None, config=meta.own_config, state_dict=tensors, **options)
        else:
            whole, found = meta.auto.from_pretrained(checkpoint.folder, config=meta.config, **options)
    extra = [name for name in found["unexpected_keys"] if not name.endswith(HARMLESS)]
    extra = stand_ins.without_empty_biases(extra) if stand_ins else extra
    complaints: dict[str, Collection[str]] = {
        "has tensors of other shapes than its config calls for": [key[0] for key in found["mismatched_keys"]],
        "lacks tensors that its config calls for": found["missing_keys"],
        "has tensors that its config doesn't explain": extra,
    }
    for complaint, names in complaints.items():
        if names:
            raise UnsupportedModel(f"The checkpoint {complaint}: {some_names(names)}.")
    if stand_ins:
        stand_ins.check(whole)
    return whole, stand_ins


@contextmanager
def _short_progress() -> Iterator[None]:
    """Hides transformers' progress bars unless they would be drawn on a terminal."""
    before = set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": options.get("disable") or None})
    )
    try:
        yield
    finally:
        set_tqdm_hook(before)


def _place_buffers(whole: nn.Module, meta: MetaModel, kernels: Kernels) -> None:
    """Moves the model's buffers to the device.

    Those that aren't stored are made again for the dtype that we compute in, which may be wider than the weights'.
    """

    def without_memory(module: nn.Module, name: str, one: Tensor) -> Any:
        return one if one.is_meta else nn.Parameter(one.to("meta"), requires_grad=False)

    hook = nn.modules.module.register_module_parameter_registration_hook(without_memory)
    try:
        fresh = meta.auto.from_config(meta.config, dtype=kernels.dtype, attn_implementation="eager")
    finally:
        hook.remove()
    stored = whole.state_dict().keys()
    for path, buffer in list(whole.named_buffers(remove_duplicate=False)):
        module, _, name = path.rpartition(".")
        made = fresh.get_buffer(path)
        value = buffer.to(made.dtype) if path in stored or made.is_meta else made
        setattr(whole.get_submodule(module), name, value.to(kernels.device, copy=True))
