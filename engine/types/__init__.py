"""The values that cross the engine's edge: settings, requests, outputs and errors. A service stores them as JSON."""

from engine.types.checks import Validator
from engine.types.config import SETTINGS, EngineConfig, FormSection, Setting
from engine.types.errors import BadMedia, InvalidConfig, InvalidRequest, InvalidValue, LoadError
from engine.types.info import ModelInfo
from engine.types.lora import LoraAdapter
from engine.types.memory import MemoryNeeds
from engine.types.messages import CallPiece, Delta, EngineRequest, Logprob, Prompt, TokenLogprobs
from engine.types.params import (
    ALL_LOGPROBS,
    MAX_ALLOWED_TOKEN_IDS,
    MAX_BAD_WORD_LENGTH,
    MAX_BAD_WORDS,
    MAX_CHOICES,
    MAX_COUNT,
    MAX_LOGIT_BIASES,
    MAX_LOGPROB_TOKEN_IDS,
    MAX_LOGPROBS,
    MAX_STOP_LENGTH,
    MAX_STOP_TOKEN_IDS,
    MAX_STOPS,
    NEUTRAL,
    PRIORITIES,
    SamplingParams,
)
from engine.types.pooling import MAX_POOLING_INPUTS, PoolingInputs, PoolingParams, PoolingRequest, Task
from engine.types.results import join_calls
from engine.types.structured import FIELD, KINDS, StructuredOutputsParams

__all__ = [
    "ALL_LOGPROBS",
    "FIELD",
    "KINDS",
    "MAX_ALLOWED_TOKEN_IDS",
    "MAX_BAD_WORDS",
    "MAX_BAD_WORD_LENGTH",
    "MAX_CHOICES",
    "MAX_COUNT",
    "MAX_LOGIT_BIASES",
    "MAX_LOGPROBS",
    "MAX_LOGPROB_TOKEN_IDS",
    "MAX_POOLING_INPUTS",
    "MAX_STOPS",
    "MAX_STOP_LENGTH",
    "MAX_STOP_TOKEN_IDS",
    "NEUTRAL",
    "PRIORITIES",
    "SETTINGS",
    "BadMedia",
    "CallPiece",
    "Delta",
    "EngineConfig",
    "EngineRequest",
    "FormSection",
    "InvalidConfig",
    "InvalidRequest",
    "InvalidValue",
    "LoadError",
    "Logprob",
    "LoraAdapter",
    "MemoryNeeds",
    "ModelInfo",
    "PoolingInputs",
    "PoolingParams",
    "PoolingRequest",
    "Prompt",
    "SamplingParams",
    "Setting",
    "StructuredOutputsParams",
    "Task",
    "TokenLogprobs",
    "Validator",
    "join_calls",
]
