"""The text families of our own decoder, by `model_type`. Each is a short file of shared parts."""

from engine.models.families import (
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    ministral3,
    mixtral,
    phi3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
)

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "ministral": llama.MINISTRAL,
    "ministral3": ministral3.MINISTRAL3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "phi3": phi3.PHI3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "gemma3": gemma3.GEMMA3,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gemma4": gemma4.GEMMA4,
    "qwen3_5_text": qwen3_5.QWEN3_5_TEXT,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "qwen3_5_moe_text": qwen3_5_moe.QWEN3_5_MOE_TEXT,
    "qwen3_5_moe": qwen3_5_moe.QWEN3_5_MOE,
    "mixtral": mixtral.MIXTRAL,
    "gpt_oss": gpt_oss.GPT_OSS,
}
