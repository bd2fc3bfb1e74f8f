"""From settings to a model that is ready to run. The cheap checks come first, and the download and weights last."""

from dataclasses import dataclass, replace

import torch

from engine.checkpoint import Checkpoint
from engine.config import EngineConfig
from engine.errors import InvalidConfig, LoadError, UnsupportedModel
from engine.execution.cpu import Cpu
from engine.execution.runner import Runner
from engine.hub import Progress, fetch_weights, find_checkpoint
from engine.info import ModelInfo
from engine.inputs.template import compile_template
from engine.kernels.interface import BLOCK_SIZE
from engine.models.loading import has_own_head, load_decoder, tensor_shapes
from engine.models.spec import DecoderSpec, read_spec
from engine.models.weights import RandomWeights, StoredWeights, Weights
from engine.outputs.vocabulary import Vocabulary


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    runner: Runner
    vocabulary: Vocabulary
    token_budget: int
    overlaps: bool


def load_model(config: EngineConfig, on_progress: Progress | None = None) -> LoadedModel:
    checkpoint = find_checkpoint(config.model, config.revision)
    spec = read_spec(checkpoint.config)
    context = _context(config, spec)
    if not checkpoint.has_tokenizer and config.load_format != "dummy":
        raise UnsupportedModel("The checkpoint has no tokenizer.json. Save its tokenizer with transformers to get one.")
    tokenizer = checkpoint.load_tokenizer()
    if template := config.chat_template or checkpoint.chat_template:
        compile_template(template)
    sampling_defaults, eos_token_ids = checkpoint.sampling_defaults, checkpoint.eos_token_ids(tokenizer)

    if config.device == "cuda":
        raise InvalidConfig("device must be auto or cpu: the engine has no GPU kernels.", "device")
    device = Cpu(config)
    spec, weights = _open_weights(config, checkpoint, spec, device.kernels.device, on_progress)
    device.check_fit(weights)
    decoder = load_decoder(spec, weights, device.kernels, context=context, narrow_to=device.narrow_to)

    token_budget = config.max_num_batched_tokens or max(device.token_budget, config.max_num_seqs or 0)
    max_sequences = min(config.max_num_seqs or device.max_sequences, token_budget)
    runner = Runner(
        decoder, token_budget=token_budget, max_sequences=max_sequences, context=context, eos_token_ids=eos_token_ids
    )
    _allocate_cache(config, device, runner, context)
    info = ModelInfo(
        folder=str(checkpoint.folder),
        revision=checkpoint.revision,
        family=spec.family,
        device=str(device.kernels.device),
        vocab_size=spec.vocab_size,
        max_model_len=context,
        max_num_seqs=max_sequences,
        kv_cache_tokens=runner.blocks * BLOCK_SIZE,
        eos_token_ids=eos_token_ids,
        sampling_defaults=sampling_defaults,
    )
    overlaps = device.overlaps if config.async_scheduling is None else config.async_scheduling
    return LoadedModel(info, runner, Vocabulary(tokenizer), token_budget, overlaps)


def _context(config: EngineConfig, spec: DecoderSpec) -> int:
    own = spec.rope.context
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


def _allocate_cache(config: EngineConfig, device: Cpu, runner: Runner, context: int) -> None:
    spec = runner.decoder.spec
    block_bytes, context_blocks = device.kernels.block_bytes(spec.layers, spec.heads), -(-context // BLOCK_SIZE)
    blocks = device.cache_bytes(runner, context_blocks * block_bytes) // block_bytes
    if blocks < context_blocks:
        advice = "raise kv_cache_memory_bytes" if config.kv_cache_memory_bytes else device.memory_advice
        shorten = f"Set max_model_len to {blocks * BLOCK_SIZE} or less, or" if blocks else "To run it,"
        raise LoadError(
            f"A context of {context} tokens needs {context_blocks * block_bytes / 2**20:.1f} MiB of KV cache, "
            f"and there is room for {blocks * block_bytes / 2**20:.1f} MiB. {shorten} {advice}."
        )
    runner.allocate_cache(blocks)
