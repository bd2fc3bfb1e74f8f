"""From a pooled model's checkpoint to its runner. The cheap checks come first, and the download and weights last."""

from dataclasses import replace

import numpy as np
import torch

from engine.checkpoints.hub import Progress, fetch_weights
from engine.checkpoints.quantized.config import read_quantization
from engine.checkpoints.random_weights import RandomWeights
from engine.checkpoints.weights import Weights
from engine.loader.device import open_device
from engine.loader.pooling_model import UNUSED, PoolingModel
from engine.loader.stages import announce
from engine.loader.weight_format import log_departures
from engine.models.encoders.parts import PackedBatch
from engine.models.layers.device_source import DeviceSource
from engine.models.layers.loader import Loader
from engine.pooling.pooler import Pooler
from engine.runner.pooling_runner import PoolingRunner
from engine.types.errors import LoadError
from engine.types.info import ModelInfo


def load_pooling_model(model: PoolingModel, on_progress: Progress | None = None) -> tuple[PoolingRunner, ModelInfo]:
    """Checks, downloads and loads a model. Raises `LoadError` or `InvalidConfig`."""
    config = model.config
    model.check_inputs()
    log_departures(config, model.checkpoint)
    announce("compiling kernels, which is slow only the first time")
    device = open_device(replace(config, kv_cache_dtype="auto"), model.gpu_dtype)
    kernels, whole = device.kernels, model.estimate(device.memory)
    needs = whole.fit(config.memory_bytes or device.share(whole))
    weights: Weights
    if config.load_format == "dummy":
        quantization = read_quantization(model.checkpoint)
        layouts = quantization.predict(model.shapes) if quantization else {}
        weights = RandomWeights(model.shapes, torch.float32, kernels.device, layouts)
    else:
        fetch_weights(
            config.model, model.checkpoint, on_progress, config.download_dir, model.spec.pipeline.weight_files
        )
        weights = stored = model.open_weights()
        stored.expect(model.shapes, UNUSED)
    announce("loading weights")
    source = DeviceSource(weights, kernels, device.narrow_to)
    try:
        encoder = model.spec.encoder.build(Loader(replace(source, rounding=model.rounding)))
        pooler = Pooler(Loader(source), model.spec)  # its few weights are not worth rounding
        limits = {"window": needs.context, "token_budget": needs.token_budget, "max_inputs": needs.sequences}
        runner = PoolingRunner(kernels, encoder, pooler, **limits)
        if device.memory.is_gpu:
            announce("warming up, and compiling GPU kernels")
            _warm_up(runner, min(needs.context, needs.token_budget), needs.sequences)
    except torch.OutOfMemoryError as error:
        advice = "Lower max_num_batched_tokens or max_model_len, or free memory on the GPU."
        raise LoadError(f"The GPU ran out of memory at start. {advice} {error}") from error
    return runner, model.info(str(kernels.device), needs.context, needs.sequences, needs.shortfall(whole))


def _warm_up(runner: PoolingRunner, longest: int, most_inputs: int) -> None:
    """Runs steps of growing sizes, since a GPU's kernels are compiled for ranges of rows."""
    for power in range(runner.token_budget.bit_length()):
        length = min(2**power, longest)
        lengths = np.full(min(2**power // length, most_inputs), length, np.int32)
        zeros = np.zeros(lengths.sum(), np.int32)
        runner.run(PackedBatch.of(zeros, zeros, lengths, np.zeros_like(lengths)))
