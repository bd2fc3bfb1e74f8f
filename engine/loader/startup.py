"""From settings to a model that is ready to run. The cheap checks come first, and the download and weights last."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.hub import Progress, fetch_weights
from engine.checkpoints.local import weight_format
from engine.grammar.vocabulary import Vocabulary
from engine.loader.decoder_weights import kv_scales, load_decoder, open_decoder_weights
from engine.loader.device import open_device
from engine.loader.draft_checks import blaming_the_draft, refuse_to_speculate
from engine.loader.estimate import NCCL_BYTES, SLACK_BYTES, ResolvedModel
from engine.loader.memory.sizing import MemoryEstimate
from engine.loader.preflight import ModelFiles
from engine.loader.stages import announce
from engine.loader.towers import lacks_optional_tower
from engine.loader.weight_format import log_departures
from engine.models.layers.device_source import DeviceSource
from engine.models.layers.loader import Loader
from engine.models.model_config import ModelConfig
from engine.models.vision.tower import Tower
from engine.runner.decoder_runner import DecoderRunner
from engine.runner.limits import LoraLimits, StepLimits
from engine.runner.padding import CaptureSizes
from engine.runner.profile_run import encode_beside_a_step
from engine.runner.runner import Runner
from engine.types.config import EngineConfig
from engine.types.errors import LoadError, PrecisionError
from engine.types.info import ModelInfo
from engine.types.params import USUAL_LOGPROBS

if TYPE_CHECKING:
    from engine.loader.ranks import Leader
    from engine.parallel.processes import Followers

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """All that an `Engine` runs on."""

    info: ModelInfo
    runner: Runner
    draft: Runner | None  # of the draft model
    tower: Tower | None
    vocabulary: Vocabulary
    overlaps: bool  # whether a step is launched before the last one has been read
    cheap_rows: int  # a step of so many takes little longer than a step of one
    followers: "Followers | None"  # the other ranks, if it is split


def load_model(config: EngineConfig, on_progress: Progress | None = None) -> LoadedModel:
    """Checks, downloads and loads a model. Raises `LoadError` or `InvalidConfig`.

    While the default dtype gives wrong answers, it starts again in a finer one.
    """
    announce("reading its config and tokenizer")
    start, dtype = Startup(files := ModelFiles(config)), None
    for model in filter(None, (files.model, files.model.draft)):
        log_departures(model.config, model.checkpoint)
    if config.load_format != "dummy":
        _fetch(files.model, on_progress)
        if lacks_optional_tower(files.model.vision, files.model.checkpoint, files.model.model_config):
            start = Startup(files := ModelFiles(config, files.model.checkpoint))
    while True:
        try:
            return start.load()
        except torch.OutOfMemoryError as error:
            advice = "Lower max_num_batched_tokens, max_num_seqs or max_model_len, or free memory on the GPU."
            raise LoadError(f"The GPU ran out of memory at start. {advice} {error}") from error
        except PrecisionError as error:
            if error.retry_as in (None, dtype):
                raise
            reason, dtype = str(error), error.retry_as
        logger.warning("%s Loading it again in %s.", reason, dtype)  # outside `except`, which holds the weights
        try:
            start = Startup(files, dtype)
        except LoadError as error:
            raise LoadError(f"{reason} In {dtype} it doesn't fit. {error}") from error


def _fetch(model: ResolvedModel, on_progress: Progress | None) -> None:
    """Downloads a model's weights and then its draft model's, which add to the same count of bytes."""
    earlier = latest = 0

    def report(done: int, total: int) -> None:
        nonlocal latest
        latest = total
        if on_progress:
            on_progress(earlier + done, earlier + total)

    fetch_weights(model.config.model, model.checkpoint, on_progress and report, model.config.download_dir)
    if draft := model.draft:
        earlier = latest
        with blaming_the_draft(draft.config):
            fetch_weights(draft.config.model, draft.checkpoint, on_progress and report, draft.config.download_dir)


class Startup:
    """One attempt to load a model on a device."""

    def __init__(self, files: ModelFiles, dtype: str | None = None) -> None:
        """Fits the model to its memory, or refuses it, before any weights are fetched. `dtype` replaces "auto"."""
        self._files, self._config = files, files.model.config
        self._model = replace(files.model, config=replace(self._config, dtype=dtype or self._config.dtype))
        announce("compiling kernels, which is slow only the first time")
        self._device = open_device(self._model.config, self._model.model_config.dtype)
        self._whole = self._estimate()
        self._share = self._config.memory_bytes or self._device.share(self._whole)
        self._needs = self._whole.fit(self._share)

    def load(self) -> LoadedModel:
        """Loads the model, with its other ranks if it is split."""
        if self._config.tensor_parallel_size == 1:
            return self._load(None)
        from engine.loader.ranks import Leader  # one rank needs none of it

        announce("starting its other ranks")
        leader = Leader(self._model, self._device)
        with leader.followers.together():
            leader.meet()
            self._share = self._config.memory_bytes or self._device.share(self._whole)  # of the fullest GPU
            return self._load(leader)

    def _load(self, leader: "Leader | None") -> LoadedModel:
        """Loads the weights, gives the KV cache what is left, and warms the kernels up."""
        announce("loading weights")
        config, device = self._config, self._device
        is_own = self._model.model_config.spec is not None
        runner, tower = self._load_own(leader) if is_own else (self._load_with_transformers(), None)
        draft = self._load_draft(self._model.draft) if self._model.draft else None
        announce("warming up, and compiling GPU kernels" if device.memory.is_gpu else "setting up the KV cache")
        encode = partial(encode_beside_a_step, runner, tower, self._model.processor.largest_tile(self._needs.context))
        share = self._share - (NCCL_BYTES if leader and device.memory.is_gpu else 0)
        cache = device.cache_bytes(runner, self._needs, share, encode)
        self._needs = self._needs.fit_cache(cache)  # a GPU has now measured what was only estimated
        runner.limits = self._limits
        sizes = self._needs.divide_cache(cache)
        runner.allocate_cache(sizes[0])
        if isinstance(runner, DecoderRunner):
            runner.capture(self._capture_sizes(runner, self._model))
        device.warm_up(runner, encode)
        if draft and self._model.draft:
            draft.allocate_cache(sizes[1])
            draft.capture(self._capture_sizes(draft, self._model.draft))
            device.warm_up(draft, lambda: None)
        overlaps = device.overlaps if config.async_scheduling is None else config.async_scheduling
        return LoadedModel(
            info=self._info(runner),
            runner=runner,
            draft=draft,
            tower=tower,
            vocabulary=Vocabulary(self._files.tokenizer),
            overlaps=overlaps and config.speculative_config is None,
            cheap_rows=min(device.cheap_rows, runner.logit_rows, runner.limits.token_budget),
            followers=leader.followers if leader else None,
        )

    def _estimate(self) -> MemoryEstimate:
        return self._model.estimate(self._device.memory, self._device.kernels)

    def _refit(self, model_config: ModelConfig) -> None:
        """Fits the model again, by what its weights have shown. The slack is there for small differences."""
        self._model = replace(self._model, model_config=model_config)
        needs = self._estimate().lowered(self._needs.context, self._needs.sequences)
        self._share = self._config.memory_bytes or max(self._share, self._device.share(needs))
        self._needs = needs.fit(self._share + SLACK_BYTES)

    def _load_own(self, leader: "Leader | None") -> tuple[Runner, Tower | None]:
        """Loads our own decoder, and any vision tower."""
        weights, model = open_decoder_weights(self._model, self._device)
        self._refit(model)
        limits, eos_ids, vision = self._limits, self._files.eos_token_ids, self._model.vision
        runner: Runner
        if leader:
            runner = leader.load(weights, model, limits, eos_ids)
        else:
            decoder = load_decoder(weights, model, self._config.rounding, self._device)
            runner = DecoderRunner(decoder, model, limits, eos_ids)
        load = Loader(DeviceSource(weights, self._device.kernels, self._device.narrow_to))
        return runner, vision.load(model.width, load) if vision else None

    def _load_draft(self, draft: ResolvedModel) -> DecoderRunner:
        announce("loading the draft model's weights")
        needs = draft.estimate_as_draft(self._device.memory)
        context = min(needs.context, self._needs.context)
        limits = StepLimits(token_budget=needs.token_budget, max_sequences=needs.sequences, context=context)
        with blaming_the_draft(draft.config):
            weights, model = open_decoder_weights(draft, self._device)
            return DecoderRunner(load_decoder(weights, model, draft.config.rounding, self._device), model, limits, ())

    def _load_with_transformers(self) -> Runner:
        from engine.transformers_backend.loading import load_with_transformers  # transformers takes seconds to import
        from engine.transformers_backend.runner import TransformersRunner

        model, model_config = load_with_transformers(
            self._config, self._model.checkpoint, self._device.kernels, self._device.narrow_to, self._needs.context
        )
        if model.is_recurrent:  # which its config may not have shown
            refuse_to_speculate(self._config)
        self._refit(model_config)
        runner = TransformersRunner(model, model_config, self._limits, self._files.eos_token_ids)
        if self._config.has_fp8_cache and self._config.load_format != "dummy":
            runner.use_kv_scales(list(kv_scales(self._model.open_weights(), runner.kernels).values()))
        return runner

    @property
    def _limits(self) -> StepLimits:
        needs, unsplit = self._needs, self._model.processor.most_unsplit(self._needs.context)
        return StepLimits(
            token_budget=needs.token_budget,
            max_sequences=needs.sequences,
            context=needs.context,
            unsplit=unsplit,
            lora=LoraLimits.of(self._config),
        )

    def _capture_sizes(self, runner: Runner, model: ResolvedModel) -> CaptureSizes:
        config = self._config
        if config.enforce_eager or config.kernels == "reference":  # the reference waits for the device, as no graph can
            return CaptureSizes()
        if asked := config.cudagraph_capture_sizes:
            return CaptureSizes(asked, asked)
        return self._device.capture_sizes(runner.limits, model.model_config)

    def _info(self, runner: Runner) -> ModelInfo:
        checkpoint, model = self._model.checkpoint, self._model.model_config
        return ModelInfo(
            folder=str(checkpoint.folder),
            revision=checkpoint.revision,
            gguf_file=checkpoint.file if isinstance(checkpoint, GgufCheckpoint) else "",
            weight_format=weight_format(checkpoint),
            tokenizer_folder=str(checkpoint.tokenizer_folder or ""),
            hf_overrides=dict(checkpoint.overrides or {}),
            family=model.family,
            route=model.route,
            device=str(runner.kernels.device),
            vocab_size=model.vocab_size,
            added_tokens=model.added_tokens,
            max_model_len=runner.limits.context,
            max_num_seqs=runner.limits.max_sequences,
            kv_cache_tokens=runner.cache_spec.tokens(runner.cache_size),
            eos_token_ids=self._files.eos_token_ids,
            sampling_defaults=self._files.sampling_defaults,
            max_new_tokens=self._files.max_new_tokens,
            max_logprobs=USUAL_LOGPROBS if self._config.max_logprobs is None else self._config.max_logprobs,
            chat_template_kwargs=dict(self._config.default_chat_template_kwargs or {}),
            mm_processor_kwargs=dict(self._config.mm_processor_kwargs or {}),
            media_limits=self._model.processor.limits,
            unused_towers=self._model.unused_towers,
            shortened=self._needs.shortfall(self._whole),
        )
