"""A pooled model's checks and its memory estimate, which need neither torch nor its weights."""

import re
from dataclasses import dataclass, replace

from engine.chat.template_check import check_template
from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import open_safetensors, weight_format
from engine.checkpoints.weights import HARMLESS, Shapes, StoredWeights, count_values
from engine.kernels.interface import BLOCK_SIZE
from engine.loader.estimate import CPU_PANEL, CUDA_BYTES, LATER_BYTES, PROCESS_BYTES, SLACK_BYTES
from engine.loader.memory.sizing import DeviceMemory, MemoryEstimate
from engine.loader.memory.weight_sizes import WeightSizes
from engine.loader.weight_format import check_format
from engine.models.layers.loader import Loader
from engine.models.layers.rounding import Rounding
from engine.models.layers.shape_source import ShapeSource
from engine.models.spec import stored_dtype
from engine.pooling.builder import PoolingBuilder
from engine.pooling.spec import PoolingSpec, read_pooling_spec
from engine.types.config import DTYPES, EngineConfig
from engine.types.errors import InvalidConfig, InvalidRequest, InvalidValue, UnsupportedModel
from engine.types.info import ModelInfo
from engine.types.params import NEUTRAL

CPU_STEP_PRODUCTS = 2**34  # multiplications in a step, which a short query may have to wait for
CPU_TOKEN_BUDGETS = (256, 1024)  # fewer rows than the first are slow, and more than the second are no faster
GPU_TOKEN_BUDGET = 16384
CPU_INPUTS, GPU_INPUTS = 128, 512
# The heads of other tasks, and buffers that older versions of transformers saved.
UNUSED = re.compile(
    rf"{HARMLESS.pattern}|embeddings\.(position|token_type)_ids|"
    r"(pooler|cls|lm_head|head|decoder|classifier|qa_outputs)\..*|score\.weight"
)


@dataclass(frozen=True)
class PoolingModel:
    """An engine's settings, with the checkpoint that they name and how it is pooled."""

    config: EngineConfig
    checkpoint: Checkpoint
    spec: PoolingSpec
    shapes: Shapes
    row_values: int  # the activations of one token
    rounding: Rounding

    @classmethod
    def of(cls, config: EngineConfig, checkpoint: Checkpoint) -> "PoolingModel":
        """Describes a model by building it without weights. Raises `LoadError` or `InvalidConfig`."""
        check_format(config, checkpoint)
        if config.tensor_parallel_size > 1:
            message = "tensor_parallel_size must be 1 for a model that makes embeddings or scores. Give it replicas."
            raise InvalidConfig(message, "tensor_parallel_size")
        spec, load = read_pooling_spec(config, checkpoint), Loader(source := ShapeSource())
        try:
            model = spec.encoder.build(load)
        except InvalidValue as error:
            raise UnsupportedModel(f"config.json: {error}") from error
        rounding = Rounding(config.rounding, dict(source.roles))  # which leaves the head's layers out
        for layer in spec.head:
            layer.load(load)
        if (asked := config.max_model_len or 0) > spec.encoder.context:
            message = f"max_model_len is {asked}, and this model's context is only {spec.encoder.context} tokens."
            raise InvalidConfig(message, "max_model_len")
        return cls(config, checkpoint, spec, source.shapes, sum(model.buffers.values()), rounding)

    @property
    def gpu_dtype(self) -> str:
        """What "auto" is on a GPU. An encoder's values are small, so float16 is safe, and finer than bfloat16."""
        named = stored_dtype(self.checkpoint.config)
        return named if self.spec.encoder.decoder or self._names_dtype("bfloat16") else "float16"

    def open_weights(self) -> StoredWeights:
        return open_safetensors(self.checkpoint, self.spec.encoder.other_prefixes, self.spec.pipeline.weight_files)

    def check_inputs(self) -> None:
        """Raises `LoadError` or `InvalidConfig` unless inputs can be built with its tokenizer and template."""
        if not self.checkpoint.has_tokenizer and self.config.load_format != "dummy":
            raise UnsupportedModel(
                "The checkpoint has no tokenizer.json. Save its tokenizer with transformers to get one."
            )
        if template := self.config.chat_template or self.checkpoint.chat_template:
            check_template(template, self.checkpoint.named_tokens, must_render=False)
        try:
            PoolingBuilder(self.info("", self.spec.window, 1), self.config.chat_template)
        except InvalidRequest as error:
            raise InvalidConfig(str(error), "chat_template") from error

    def estimate(self, memory: DeviceMemory) -> MemoryEstimate:
        """Returns what the model needs of this device, with its whole window. It has no KV cache."""
        config = replace(self.config, device="cuda" if memory.is_gpu else "cpu", kv_cache_memory_bytes=None)
        dtype, decoder = DTYPES[config.dtype], self.spec.encoder.decoder
        sizes = WeightSizes.of(config, self.checkpoint, self.shapes, self.open_weights)
        matrices = {name: shape for name, shape in self.shapes.items() if not name.endswith("embeddings.weight")}
        packed = count_values(matrices)
        tables = count_values(self.shapes) - packed  # an encoder's tables are kept as its activations are
        stored: float
        if memory.is_gpu:
            item = stored = 4 if dtype == "float32" else 2
            budget, inputs, beside = GPU_TOKEN_BUDGET, GPU_INPUTS, CUDA_BYTES + LATER_BYTES
        else:
            item, stored = 4, 2 if dtype.endswith("16") else sizes.bytes_per_value
            budget = min(max(CPU_STEP_PRODUCTS // packed, CPU_TOKEN_BUDGETS[0]), CPU_TOKEN_BUDGETS[1])
            inputs, beside = CPU_INPUTS, PROCESS_BYTES
        budget = config.max_num_batched_tokens or budget
        inputs = min(config.max_num_seqs or inputs, budget)
        # Attention copies one layer's keys and values.
        scratch = decoder.layers[0].heads.block_values(1, CPU_PANEL) // BLOCK_SIZE if decoder else self.row_values // 4
        # A CPU's products copy their inputs, and earlier steps' captures keep the smaller copies that they had.
        copied = 0 if memory.is_gpu else 2 * max(shape[-1] for shape in matrices.values() if len(shape) == 2)
        row_bytes = (self.row_values + scratch + copied) * item
        return MemoryEstimate(
            config=config,
            context=config.max_model_len or self.spec.window,
            sequences=inputs,
            token_budget=budget,
            weight_bytes=sizes.total(matrices, stored, self.rounding) + tables * item,
            step_bytes=budget * row_bytes + inputs * BLOCK_SIZE * scratch * item + beside + SLACK_BYTES,
            caches=(),
            logit_bytes=0,
            state_bytes=0,
            working_bytes=lambda window: window * row_bytes if window > budget else 0,
            savings=sizes.savings(matrices, stored, self.rounding),
        )

    def info(self, device: str, window: int, inputs: int, shortened: str = "") -> ModelInfo:
        """Returns what an engine reports of the model, once it has been fitted to a device."""
        checkpoint, spec, embeds = self.checkpoint, self.spec, self.spec.task == "embed"
        return ModelInfo(
            folder=str(checkpoint.folder),
            revision=checkpoint.revision,
            weight_format=weight_format(checkpoint),
            tokenizer_folder=str(checkpoint.tokenizer_folder or ""),
            hf_overrides=dict(checkpoint.overrides or {}),
            family=checkpoint.config["model_type"],
            device=device,
            vocab_size=spec.encoder.vocab_size,
            max_model_len=window,
            max_num_seqs=inputs,
            kv_cache_tokens=0,
            shortened=shortened,
            eos_token_ids=(),
            sampling_defaults=dict(NEUTRAL),
            chat_template_kwargs=dict(self.config.default_chat_template_kwargs or {}),
            task=spec.task,
            dimensions=(spec.overrides.dimensions or spec.pipeline.dimensions or spec.outputs) if embeds else None,
            most_dimensions=spec.outputs if embeds else None,
            labels=spec.labels,
            prompts=spec.pipeline.prompts,
            default_prompt=spec.pipeline.default_prompt,
            truncates=self.config.truncate_inputs,
        )

    def _names_dtype(self, *dtypes: str) -> bool:
        return (self.checkpoint.config.get("dtype") or self.checkpoint.config.get("torch_dtype")) in dtypes
