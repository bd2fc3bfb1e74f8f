"""From settings to a model that is ready to run. The cheap checks come first, and the download and weights last."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.errors import InvalidConfig, LoadError, UnsupportedModel
from engine.execution.device import Device, open_device
from engine.execution.rehearsal import encode_beside_a_step
from engine.execution.runner import Limits, Runner
from engine.hub import Progress, fetch_weights, find_checkpoint
from engine.info import ModelInfo
from engine.inputs.processor import Processor
from engine.inputs.template import compile_template
from engine.kernels.interface import BLOCK_SIZE
from engine.models.loading import has_own_head, load_decoder
from engine.models.spec import DecoderSpec, read_spec
from engine.models.tensors import Shapes, tensor_shapes
from engine.models.vision import open_vision
from engine.models.vision.adapter import Survey
from engine.models.vision.tower import Tower
from engine.models.weights import RandomWeights, StoredWeights, Weights
from engine.outputs.vocabulary import Vocabulary
from engine.sizing import Context, weight_bytes


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    runner: Runner
    tower: Tower | None
    vocabulary: Vocabulary
    overlaps: bool
    cheap_rows: int


def load_model(config: EngineConfig, on_progress: Progress | None = None) -> LoadedModel:
    checkpoint = find_checkpoint(config.model, config.revision)
    spec = read_spec(checkpoint.config)
    context = _context(config, spec.rope.context)
    if not checkpoint.has_tokenizer and config.load_format != "dummy":
        raise UnsupportedModel("The checkpoint has no tokenizer.json. Save its tokenizer with transformers to get one.")
    tokenizer = checkpoint.load_tokenizer()
    if template := config.chat_template or checkpoint.chat_template:
        compile_template(template)
    vision = open_vision(checkpoint, spec.family, config.limit_mm_per_prompt)
    processor = vision.processor if vision else Processor(checkpoint, {})
    if checkpoint.has_tokenizer:
        processor.check_tokenizer(tokenizer)
    sampling_defaults = checkpoint.sampling_defaults
    eos_token_ids = checkpoint.eos_token_ids(tokenizer, spec.vocab_size, processor.eos_tokens)

    def survey(stored: Shapes) -> Survey:
        return vision.survey(spec.width, context, stored) if vision else Survey({}, 0)

    device = open_device(config, spec)
    advice = "raise kv_cache_memory_bytes" if config.kv_cache_memory_bytes else device.memory_advice
    whole = Context(context, device.kernels.block_bytes(spec.layers, spec.heads), advice)
    foreseen, surveyed = device.narrow_to or getattr(torch, spec.dtype), survey({})
    whole = replace(whole, tower_bytes=surveyed.working_values * device.kernels.dtype.itemsize)
    shapes = {**tensor_shapes(spec), **surveyed.shapes}
    device.check_fit(weight_bytes(config, spec, shapes, foreseen.itemsize), whole)
    if config.load_format == "dummy":
        weights: Weights = RandomWeights(shapes, getattr(torch, spec.dtype), device.kernels.device)
    else:
        fetch_weights(config.model, checkpoint, on_progress)
        spec, weights = _open_weights(checkpoint, spec, survey)
    if not config.quantization:
        device.check_fit(weights.bytes_as(device.narrow_to), whole)  # a config can be wrong about its dtype
    token_budget = config.max_num_batched_tokens or max(device.token_budget, config.max_num_seqs or 0)
    limits = Limits(token_budget, min(config.max_num_seqs or device.max_sequences, token_budget), context)
    try:
        decoder = load_decoder(spec, weights, device.kernels, context, device.narrow_to, int8=bool(config.quantization))
        runner = Runner(decoder, limits, eos_token_ids, captures_any_shape=device.captures_any_shape)
        tower = vision.load(spec.width, weights, device.kernels, device.narrow_to) if vision else None
        encode = partial(encode_beside_a_step, runner, tower, processor.largest_tile(context))
        whole.check_fit(room := device.cache_bytes(runner, whole, encode))
        runner.allocate_cache(room // whole.block_bytes)
        runner.capture_ladder(_ladder(config, device, limits.max_sequences))
        device.warm_up(runner, encode)
    except torch.OutOfMemoryError as error:
        advice = "Lower max_num_batched_tokens, max_num_seqs or max_model_len, or free memory on the GPU."
        raise LoadError(f"The GPU ran out of memory at start. {advice} {error}") from error

    info = ModelInfo(
        folder=str(checkpoint.folder),
        revision=checkpoint.revision,
        family=spec.family,
        device=str(device.kernels.device),
        vocab_size=spec.vocab_size,
        added_tokens=spec.added_tokens,
        max_model_len=context,
        max_num_seqs=limits.max_sequences,
        kv_cache_tokens=runner.blocks * BLOCK_SIZE,
        eos_token_ids=eos_token_ids,
        sampling_defaults=sampling_defaults,
        media_limits=processor.limits,
    )
    overlaps = device.overlaps if config.async_scheduling is None else config.async_scheduling
    overlaps = overlaps and config.speculative_config is None
    cheap_rows = min(device.cheap_rows, runner.logit_rows, limits.token_budget)
    return LoadedModel(info, runner, tower, Vocabulary(tokenizer), overlaps, cheap_rows)


def _context(config: EngineConfig, own: int) -> int:
    if (config.max_model_len or 0) > own:
        message = f"max_model_len is {config.max_model_len}, and this model's context is only {own} tokens."
        raise InvalidConfig(message, "max_model_len")
    return config.max_model_len or own


def _open_weights(
    checkpoint: Checkpoint, spec: DecoderSpec, survey: Callable[[Shapes], Survey]
) -> tuple[DecoderSpec, Weights]:
    weights = StoredWeights(checkpoint, spec.traits.names.other_prefixes)
    if spec.tied_head and has_own_head(spec, weights):
        spec = replace(spec, tied_head=False)
    weights.expect({**tensor_shapes(spec), **survey(weights.shapes).shapes})
    return spec, weights


def _ladder(config: EngineConfig, device: Device, max_sequences: int) -> list[int]:
    if config.enforce_eager or config.kernels == "reference":  # the reference waits for the device, which no graph can
        return []
    return [size for size in config.cudagraph_capture_sizes or device.ladder(max_sequences) if size <= max_sequences]
