"""Opens and checks the weights of a model of our own decoder, and loads one rank's shard of them."""

from dataclasses import replace

import torch

from engine.checkpoints.quantized.config import read_quantization
from engine.checkpoints.random_weights import RandomWeights
from engine.checkpoints.weights import StoredWeights, Weights
from engine.kernels.interface import Kernels, KvScales
from engine.loader.cpu import Cpu
from engine.loader.estimate import ResolvedModel
from engine.loader.gpu import Gpu
from engine.models.decoder import Decoder
from engine.models.layers.device_source import DeviceSource
from engine.models.layers.loader import Loader
from engine.models.layers.shard import Collectives
from engine.models.model_config import ModelConfig
from engine.models.spec import DecoderSpec


def open_decoder_weights(resolved: ResolvedModel, device: Cpu | Gpu) -> tuple[Weights, ModelConfig]:
    """Returns a model's weights once they are checked, and its config as they show it."""
    model, spec = resolved.model_config, resolved.model_config.spec
    assert spec is not None
    if resolved.config.load_format == "dummy":
        shapes = {**model.shapes, **resolved.measure_tower({})[0]}
        quantization = read_quantization(resolved.checkpoint)
        layouts = quantization.predict(model.shapes, resolved.other_prefixes) if quantization else {}
        return RandomWeights(shapes, getattr(torch, spec.dtype), device.kernels.device, layouts), model
    stored = resolved.open_weights()
    if (other := spec.family.respelled) and f"{other.names.body}.{other.names.embedding}" in stored.shapes:
        spec = replace(spec, family=other)
    if spec.tied_head and _has_own_head(spec, stored):
        spec = replace(spec, tied_head=False)
    if spec is not model.spec or spec.added_tokens:
        model = ModelConfig.of(spec, stored.shapes, model.shard)
    stored.expect({**model.shapes, **resolved.measure_tower(stored.shapes)[0]}, spec.family.names.harmless)
    return stored, model


def load_decoder(
    weights: Weights, model: ModelConfig, rounding: str | None, device: Cpu | Gpu, ranks: Collectives | None = None
) -> Decoder:
    """Loads the model's shard onto a device."""
    assert model.spec is not None
    source = DeviceSource(weights, device.kernels, device.narrow_to, model.rounding(rounding))
    scales = kv_scales(weights, device.kernels)
    return Decoder(Loader(source, shard=replace(model.shard, collectives=ranks)), model.spec, scales)


def kv_scales(weights: Weights, kernels: Kernels) -> dict[int, KvScales]:
    """Returns the scales that a checkpoint has for its layers' KV cache, if these kernels keep that in FP8."""
    if kernels.cache_dtype.itemsize > 1 or not isinstance(weights, StoredWeights):
        return {}
    return {layer: KvScales(*both) for layer, both in weights.kv_scales().items()}


def _has_own_head(spec: DecoderSpec, weights: Weights) -> bool:
    """Tells whether the head differs from the embedding that the config ties it to.

    Some fine-tunes train the head apart and leave the config as it was. transformers then uses that head.
    """
    names = spec.family.names
    head, embedding = f"{names.head}.weight", f"{names.body}.{names.embedding}"
    if not {head, embedding} <= weights.shapes.keys():
        return False
    first, second = weights.read(head), weights.read(embedding)
    return not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and torch.equal(first, second))
