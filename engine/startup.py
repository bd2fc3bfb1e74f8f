"""From settings to a model that is ready to run. The cheap checks come first, and the download and weights last."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from engine.config import EngineConfig
from engine.errors import InvalidConfig, LoadError
from engine.execution.captured import DecoderRunner
from engine.execution.device import Device, open_device
from engine.execution.rehearsal import encode_beside_a_step
from engine.execution.runner import Limits, Runner
from engine.hub import Progress, fetch_weights
from engine.info import ModelInfo
from engine.kernels.interface import BLOCK_SIZE
from engine.models.loading import has_own_head, load_decoder
from engine.models.spec import DecoderSpec
from engine.models.tensors import Shapes, tensor_shapes
from engine.models.vision.adapter import Survey
from engine.models.vision.tower import Tower
from engine.models.weights import RandomWeights, StoredWeights, Weights
from engine.outputs.vocabulary import Vocabulary
from engine.preflight import SmallFiles
from engine.sizing import Context, row_values, weight_bytes


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    runner: Runner
    tower: Tower | None
    vocabulary: Vocabulary
    overlaps: bool
    cheap_rows: int


def load_model(config: EngineConfig, on_progress: Progress | None = None) -> LoadedModel:
    start = Startup(config, files := SmallFiles(config))
    if config.load_format != "dummy":
        fetch_weights(config.model, files.checkpoint, on_progress)
    try:
        runner, tower = start.load()
    except torch.OutOfMemoryError as error:
        advice = "Lower max_num_batched_tokens, max_num_seqs or max_model_len, or free memory on the GPU."
        raise LoadError(f"The GPU ran out of memory at start. {advice} {error}") from error
    device, blueprint = start.device, files.blueprint
    info = ModelInfo(
        folder=str(files.checkpoint.folder),
        revision=files.checkpoint.revision,
        family=blueprint.family,
        route=blueprint.route,
        device=str(device.kernels.device),
        vocab_size=blueprint.vocab_size,
        added_tokens=blueprint.added_tokens,
        max_model_len=files.context,
        max_num_seqs=runner.limits.max_sequences,
        kv_cache_tokens=runner.blocks * BLOCK_SIZE,
        eos_token_ids=files.eos_token_ids,
        sampling_defaults=files.sampling_defaults,
        media_limits=files.processor.limits,
    )
    overlaps = device.overlaps if config.async_scheduling is None else config.async_scheduling
    overlaps = overlaps and config.speculative_config is None
    cheap_rows = min(device.cheap_rows, runner.logit_rows, runner.limits.token_budget)
    return LoadedModel(info, runner, tower, Vocabulary(files.tokenizer), overlaps, cheap_rows)


class Startup:
    def __init__(self, config: EngineConfig, files: SmallFiles) -> None:
        """Refuses what can't fit, before any weights are fetched."""
        self._config, self._files, blueprint = config, files, files.blueprint
        self.device: Device = open_device(config, blueprint.dtype)
        device, tower, unsplit = self.device, self._survey({}), files.processor.most_unsplit(files.context)
        self._whole = Context(
            files.context,
            device.kernels.block_bytes(blueprint.cached_layers, blueprint.heads),
            "raise kv_cache_memory_bytes" if config.kv_cache_memory_bytes else device.memory_advice,
            (tower.working_values + unsplit * row_values(blueprint)) * device.kernels.dtype.itemsize,
        )
        self._shapes = {**blueprint.shapes, **tower.shapes}
        foreseen = device.narrow_to or getattr(torch, blueprint.dtype)
        device.check_fit(weight_bytes(config, blueprint, self._shapes, foreseen.itemsize), self._whole)
        budget = config.max_num_batched_tokens or max(device.token_budget, config.max_num_seqs or 0)
        self._limits = Limits(budget, min(config.max_num_seqs or device.max_sequences, budget), files.context, unsplit)

    def load(self) -> tuple[Runner, Tower | None]:
        files, device, spec = self._files, self.device, self._files.blueprint.spec
        vision = files.vision
        runner, weights = self._load_own(spec) if spec else self._load_general()
        tower = vision.load(files.blueprint.width, weights, device.kernels, device.narrow_to) if vision else None
        encode = partial(encode_beside_a_step, runner, tower, files.processor.largest_tile(files.context))
        whole = replace(self._whole, block_bytes=runner.block_bytes)
        whole.check_fit(room := device.cache_bytes(runner, whole, encode))
        runner.allocate_cache(room // whole.block_bytes)
        if isinstance(runner, DecoderRunner):
            runner.capture_ladder(self._ladder())
        device.warm_up(runner, encode)
        return runner, tower

    def _load_own(self, spec: DecoderSpec) -> tuple[Runner, Weights]:
        files, device, int8 = self._files, self.device, bool(self._config.quantization)
        if self._config.load_format == "dummy":
            weights: Weights = RandomWeights(self._shapes, getattr(torch, spec.dtype), device.kernels.device)
        else:
            weights = stored = StoredWeights(files.checkpoint, spec.traits.names.other_prefixes)
            if spec.tied_head and has_own_head(spec, stored):
                spec = replace(spec, tied_head=False)
            stored.expect({**tensor_shapes(spec), **self._survey(stored.shapes).shapes})
        if not int8:
            device.check_fit(weights.bytes_as(device.narrow_to), self._whole)  # a config can be wrong about its dtype
        decoder = load_decoder(spec, weights, device.kernels, files.context, device.narrow_to, int8=int8)
        given = files.blueprint, self._limits, files.eos_token_ids
        return DecoderRunner(decoder, *given, any_shape=device.captures_any_shape), weights

    def _load_general(self) -> tuple[Runner, Weights]:
        from engine.general.loading import load_stock  # transformers takes seconds to import
        from engine.general.runner import StockRunner

        files, device = self._files, self.device
        model, tower, state_bytes = load_stock(
            self._config, files.checkpoint, device.kernels, device.narrow_to, files.context
        )
        tower.expect(self._survey(tower.shapes).shapes)
        if model.is_recurrent and self._config.speculative_config:
            message = "speculative_config must be unset for this model, whose recurrent state can't take a guess back."
            raise InvalidConfig(message, "speculative_config")
        states = self._limits.max_sequences * state_bytes
        self._whole = replace(self._whole, working_bytes=self._whole.working_bytes + states)
        return StockRunner(model, files.blueprint, self._limits, files.eos_token_ids), tower

    def _survey(self, stored: Shapes) -> Survey:
        files = self._files
        return files.vision.survey(files.blueprint.width, files.context, stored) if files.vision else Survey({}, 0)

    def _ladder(self) -> list[int]:
        config, seats = self._config, self._limits.max_sequences
        if config.enforce_eager or config.kernels == "reference":  # the reference waits for the device, as no graph can
            return []
        return [size for size in config.cudagraph_capture_sizes or self.device.ladder(seats) if size <= seats]
