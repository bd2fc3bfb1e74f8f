"""From settings to a model that is ready to run. The cheap checks come first, and the download and weights last."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from engine.checkpoints.hub import Progress, fetch_weights
from engine.checkpoints.vocabulary import Vocabulary
from engine.checkpoints.weights import RandomWeights, StoredWeights, Weights
from engine.kernels.interface import BLOCK_SIZE
from engine.loader.device import Device, open_device
from engine.loader.preflight import SmallFiles
from engine.loader.sizing import SLACK_BYTES, MemoryEstimate, block_bytes, estimate
from engine.loader.stages import announce
from engine.models.loading import has_own_head, load_decoder
from engine.models.spec import DecoderSpec
from engine.models.tensors import Shapes, tensor_shapes
from engine.models.vision.adapter import Survey
from engine.models.vision.tower import Tower
from engine.runner.decoder_runner import DecoderRunner
from engine.runner.profile_run import encode_beside_a_step
from engine.runner.runner import Runner, StepLimits
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig, LoadError, PrecisionError
from engine.types.info import ModelInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    runner: Runner
    tower: Tower | None
    vocabulary: Vocabulary
    overlaps: bool
    cheap_rows: int


def load_model(config: EngineConfig, on_progress: Progress | None = None) -> LoadedModel:
    announce("reading its config and tokenizer")
    start = Startup(config, files := SmallFiles(config))
    if config.load_format != "dummy":
        fetch_weights(config.model, files.checkpoint, on_progress)
    try:
        start, runner, tower = _load_precisely(start, config, files)
    except torch.OutOfMemoryError as error:
        advice = "Lower max_num_batched_tokens, max_num_seqs or max_model_len, or free memory on the GPU."
        raise LoadError(f"The GPU ran out of memory at start. {advice} {error}") from error
    device, model_config = start.device, files.model_config
    info = ModelInfo(
        folder=str(files.checkpoint.folder),
        revision=files.checkpoint.revision,
        family=model_config.family,
        route=model_config.route,
        device=str(device.kernels.device),
        vocab_size=model_config.vocab_size,
        added_tokens=model_config.added_tokens,
        max_model_len=runner.limits.context,
        max_num_seqs=runner.limits.max_sequences,
        kv_cache_tokens=runner.blocks * BLOCK_SIZE,
        eos_token_ids=files.eos_token_ids,
        sampling_defaults=files.sampling_defaults,
        media_limits=files.processor.limits,
        shortened=start.shortened,
    )
    overlaps = device.overlaps if config.async_scheduling is None else config.async_scheduling
    overlaps = overlaps and config.speculative_config is None
    cheap_rows = min(device.cheap_rows, runner.logit_rows, runner.limits.token_budget)
    return LoadedModel(info, runner, tower, Vocabulary(files.tokenizer), overlaps, cheap_rows)


def _load_precisely(
    start: "Startup", config: EngineConfig, files: SmallFiles
) -> tuple["Startup", Runner, Tower | None]:
    """Loads the model, starting again in a finer dtype while the default one gives wrong answers."""
    dtype = None
    while True:
        try:
            return start, *start.load()
        except PrecisionError as error:
            if error.retry_as in (None, dtype):
                raise
            reason, dtype = str(error), error.retry_as
        logger.warning("%s Loading it again in %s.", reason, dtype)  # outside `except`, which holds the weights
        try:
            start = Startup(config, files, dtype)
        except LoadError as error:
            raise LoadError(f"{reason} In {dtype} it doesn't fit. {error}") from error


class Startup:
    def __init__(self, config: EngineConfig, files: SmallFiles, dtype: str | None = None) -> None:
        """Fits the model to its memory, or refuses it, before any weights are fetched. `dtype` replaces "auto"."""
        self._config, self._files, model_config = config, files, files.model_config
        config = replace(config, dtype=dtype or config.dtype)
        announce("compiling kernels, which is slow only the first time")
        self.device: Device = open_device(config, model_config.dtype)
        whole = estimate(config, files.checkpoint, model_config, files.vision, self.device.memory)
        self._whole = replace(whole, block_bytes=block_bytes(model_config, self.device.kernels.block_bytes))
        self._share = config.memory_bytes or self.device.share(self._whole)
        self._needs = self._whole.fit(self._share)

    @property
    def shortened(self) -> str:
        return self._needs.shortfall(self._whole)

    def load(self) -> tuple[Runner, Tower | None]:
        announce("loading weights")
        files, device, spec = self._files, self.device, self._files.model_config.spec
        vision = files.vision
        runner, weights = self._load_own(spec) if spec else self._load_with_transformers()
        tower = vision.load(files.model_config.width, weights, device.kernels, device.narrow_to) if vision else None
        announce("warming up, and compiling GPU kernels" if device.memory.is_gpu else "setting up the KV cache")
        encode = partial(encode_beside_a_step, runner, tower, files.processor.largest_tile(self._needs.context))
        cache = device.cache_bytes(runner, self._needs, self._share, encode)
        self._needs = self._needs.fit_cache(cache)  # a GPU has now measured what was only estimated
        runner.limits = self._limits
        runner.allocate_cache(cache // runner.block_bytes)
        if isinstance(runner, DecoderRunner):
            runner.capture(self._capture_sizes())
        device.warm_up(runner, encode)
        return runner, tower

    @property
    def _limits(self) -> StepLimits:
        needs = self._needs
        unsplit = self._files.processor.most_unsplit(needs.context)
        return StepLimits(needs.token_budget, needs.sequences, needs.context, unsplit)

    def _correct(self, needs: MemoryEstimate) -> None:
        """Fits the model again, by what the weights have shown. The slack is there for small differences."""
        self._share = self._config.memory_bytes or max(self._share, self.device.share(needs))
        self._needs = needs.fit(self._share + SLACK_BYTES)

    def _load_own(self, spec: DecoderSpec) -> tuple[Runner, Weights]:
        files, device, int8 = self._files, self.device, bool(self._config.quantization)
        if self._config.load_format == "dummy":
            shapes = {**files.model_config.shapes, **self._survey({}).shapes}
            weights: Weights = RandomWeights(shapes, getattr(torch, spec.dtype), device.kernels.device)
        else:
            weights = stored = StoredWeights(files.checkpoint, spec.traits.names.other_prefixes)
            if spec.tied_head and has_own_head(spec, stored):
                spec = replace(spec, tied_head=False)
            stored.expect({**tensor_shapes(spec), **self._survey(stored.shapes).shapes})
        if not int8 and (files.processor.limits or not files.vision):  # otherwise they don't all take their size
            self._correct(replace(self._needs, weight_bytes=weights.bytes_as(device.narrow_to)))
        decoder = load_decoder(spec, weights, device.kernels, self._needs.context, device.narrow_to, int8=int8)
        given = files.model_config, self._limits, files.eos_token_ids
        return DecoderRunner(decoder, *given, any_shape=device.captures_any_shape), weights

    def _load_with_transformers(self) -> tuple[Runner, Weights]:
        from engine.transformers_backend.loading import load_with_transformers  # transformers takes seconds to import
        from engine.transformers_backend.runner import TransformersRunner

        files, device = self._files, self.device
        model, tower, state_bytes = load_with_transformers(
            self._config, files.checkpoint, device.kernels, device.narrow_to, self._needs.context
        )
        tower.expect(self._survey(tower.shapes).shapes)
        if model.is_recurrent and self._config.speculative_config:
            message = (
                "speculative_config must be unset for this model, whose recurrent state can't take a draft token back."
            )
            raise InvalidConfig(message, "speculative_config")
        self._correct(replace(self._needs, block_bytes=model.block_bytes, state_bytes=state_bytes))
        return TransformersRunner(model, files.model_config, self._limits, files.eos_token_ids), tower

    def _survey(self, stored: Shapes) -> Survey:
        vision, width = self._files.vision, self._files.model_config.width
        return vision.survey(width, self._needs.context, stored) if vision else Survey({}, 0)

    def _capture_sizes(self) -> list[int]:
        config, max_sequences = self._config, self._limits.max_sequences
        if config.enforce_eager or config.kernels == "reference":  # the reference waits for the device, as no graph can
            return []
        return [
            size
            for size in config.cudagraph_capture_sizes or self.device.capture_sizes(max_sequences)
            if size <= max_sequences
        ]
