"""From settings to a model that is ready to run. The cheap checks come first, and the download and weights last."""

from dataclasses import dataclass, replace

import torch

from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.errors import InvalidConfig, LoadError, UnsupportedModel
from engine.execution.device import Device, open_device
from engine.execution.runner import Limits, Runner
from engine.hub import Progress, fetch_weights, find_checkpoint
from engine.info import ModelInfo
from engine.inputs.template import compile_template
from engine.kernels.interface import BLOCK_SIZE
from engine.models.loading import has_own_head, load_decoder
from engine.models.spec import DecoderSpec, read_spec
from engine.models.tensors import count_values, tensor_shapes
from engine.models.weights import RandomWeights, StoredWeights, Weights
from engine.outputs.vocabulary import Vocabulary
from engine.sizing import Context


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    runner: Runner
    vocabulary: Vocabulary
    overlaps: bool


def load_model(config: EngineConfig, on_progress: Progress | None = None) -> LoadedModel:
    checkpoint = find_checkpoint(config.model, config.revision)
    spec = read_spec(checkpoint.config)
    context = _context(config, spec.rope.context)
    if not checkpoint.has_tokenizer and config.load_format != "dummy":
        raise UnsupportedModel("The checkpoint has no tokenizer.json. Save its tokenizer with transformers to get one.")
    tokenizer = checkpoint.load_tokenizer()
    if template := config.chat_template or checkpoint.chat_template:
        compile_template(template)
    sampling_defaults, eos_token_ids = checkpoint.sampling_defaults, checkpoint.eos_token_ids(tokenizer)

    device = open_device(config, spec)
    advice = "raise kv_cache_memory_bytes" if config.kv_cache_memory_bytes else device.memory_advice
    whole = Context(context, device.kernels.block_bytes(spec.layers, spec.heads), advice)
    foreseen = device.narrow_to or getattr(torch, spec.dtype)
    device.check_fit(count_values(tensor_shapes(spec)) * foreseen.itemsize, whole)
    spec, weights = _open_weights(config, checkpoint, spec, device.kernels.device, on_progress)
    device.check_fit(weights.bytes_as(device.narrow_to), whole)  # a config can be wrong about its dtype
    token_budget = config.max_num_batched_tokens or max(device.token_budget, config.max_num_seqs or 0)
    limits = Limits(token_budget, min(config.max_num_seqs or device.max_sequences, token_budget), context)
    try:
        decoder = load_decoder(spec, weights, device.kernels, context, device.narrow_to)
        runner = Runner(decoder, limits, eos_token_ids, captures_any_shape=device.captures_any_shape)
        whole.check_fit(room := device.cache_bytes(runner, whole))
        runner.allocate_cache(room // whole.block_bytes)
        runner.capture_ladder(_ladder(config, device, limits.max_sequences))
        device.warm_up(runner)
    except torch.OutOfMemoryError as error:
        advice = "Lower max_num_batched_tokens or max_num_seqs, or free memory on the GPU."
        raise LoadError(f"The GPU ran out of memory at start. {advice} {error}") from error

    info = ModelInfo(
        folder=str(checkpoint.folder),
        revision=checkpoint.revision,
        family=spec.family,
        device=str(device.kernels.device),
        vocab_size=spec.vocab_size,
        max_model_len=context,
        max_num_seqs=limits.max_sequences,
        kv_cache_tokens=runner.blocks * BLOCK_SIZE,
        eos_token_ids=eos_token_ids,
        sampling_defaults=sampling_defaults,
    )
    overlaps = device.overlaps if config.async_scheduling is None else config.async_scheduling
    return LoadedModel(info, runner, Vocabulary(tokenizer), overlaps)


def _context(config: EngineConfig, own: int) -> int:
    if (config.max_model_len or 0) > own:
        message = f"max_model_len is {config.max_model_len}, and this model's context is only {own} tokens."
        raise InvalidConfig(message, "max_model_len")
    return config.max_model_len or own


def _open_weights(
    config: EngineConfig, checkpoint: Checkpoint, spec: DecoderSpec, device: torch.device, on_progress: Progress | None
) -> tuple[DecoderSpec, Weights]:
    if config.load_format == "dummy":
        return spec, RandomWeights(tensor_shapes(spec), getattr(torch, spec.dtype), device)
    fetch_weights(config.model, checkpoint, on_progress)
    weights = StoredWeights(checkpoint, tensor_shapes(spec))
    if spec.tied_head and has_own_head(weights):
        spec = replace(spec, tied_head=False)
        weights = StoredWeights(checkpoint, tensor_shapes(spec))
    return spec, weights


def _ladder(config: EngineConfig, device: Device, max_sequences: int) -> list[int]:
    if config.enforce_eager or config.kernels == "reference":  # the reference waits for the device, which no graph can
        return []
    return [size for size in config.cudagraph_capture_sizes or device.ladder(max_sequences) if size <= max_sequences]
