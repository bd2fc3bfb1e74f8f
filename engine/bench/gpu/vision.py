"""Checks each vision family on the GPU against the reference kernels in float32 on the CPU, with random weights."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from engine.bench.gpu.checks import LOGPROB_TOLERANCE, no_accidental_waits, verdict
from engine.bench.gpu.families import DECODER, EXPERTS, FORCED, HYBRID, worst_difference, write_weights
from engine.bench.gpu.plan import BenchPlan, Result, folder_with, shape
from engine.checkpoints.weights import Shapes
from engine.llm import LLM
from engine.loader.estimate import ResolvedModel
from engine.multimodal.processor import Processor
from engine.types.config import EngineConfig
from engine.types.results import RequestOutput

CONTEXT = 1024
PIXELS = {"size": {"shortest_edge": 3136, "longest_edge": 200_000}}
SIGLIP = {"hidden_size": 144, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
GRID = {"hidden_size": 160, "intermediate_size": 108, "depth": 2, "num_heads": 2}
POOLING = {"hidden_size": 144, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2}
MOLMO_MLP = "model.vision_backbone.image_vit.transformer.resblocks.{}.feed_forward.w1.weight"


@dataclass(frozen=True)
class Case:
    """A small model of one family: its config, and its preprocessor's."""

    config: Mapping[str, Any]
    preprocessing: Mapping[str, Any]
    stored: Shapes = field(default_factory=dict)  # sizes that the family reads from its tensors
    clips: bool = True


def _sections(*sections: int) -> dict[str, Any]:
    return {"rope_scaling": {"type": "default", "mrope_section": sections}}


CASES = {
    "smolvlm": Case(
        {"text_config": shape("llama", *DECODER), "vision_config": SIGLIP},
        {"size": {"longest_edge": 448}, "max_image_size": {"longest_edge": 192}, "resample": 3},
        clips=False,  # they need num2words, and are only more pictures to the tower
    ),
    "molmo": Case({}, {"max_crops": 1}, {MOLMO_MLP.format(i): (40, 128) for i in range(9)}, clips=False),
    "minicpmv": Case(
        {"version": 4.5, "query_num": 16, "vision_config": {**SIGLIP, "image_size": 140, "patch_size": 14}},
        {"scale_resolution": 168},
    ),
    "molmo2": Case(
        {
            "text_config": shape("molmo2_text", *DECODER),
            "vision_config": {**SIGLIP, "num_key_value_heads": 2, "image_size": [98, 98]},
            "adapter_config": {**POOLING, "vision_feature_layer": [1, 0], "text_hidden_size": 256},
        },
        {"size": {"height": 98, "width": 98}, "overlap_margins": [1, 1], "max_crops": 2},
    ),
    "minicpmv4_6": Case(
        {
            "text_config": {**shape("qwen3_5_text", *DECODER), **HYBRID},
            "vision_config": {**SIGLIP, "image_size": 140, "patch_size": 14},
            "insert_layer_id": 0,
        },
        {"scale_resolution": 168, "max_slice_nums": 2},
    ),
    "glm4v": Case({"vision_config": GRID, "partial_rotary_factor": 0.5, **_sections(4, 6, 6)}, PIXELS),
    "qwen2_5_vl": Case({"vision_config": {**GRID, "fullatt_block_indexes": [1]}, **_sections(8, 12, 12)}, PIXELS),
    "qwen3_vl": Case({"vision_config": {**GRID, "deepstack_visual_indexes": [0]}, **_sections(12, 10, 10)}, PIXELS),
    "qwen3_5": Case({"vision_config": GRID, **HYBRID, **_sections(3, 3, 2)}, PIXELS),
    "qwen3_vl_moe": Case(
        {"vision_config": {**GRID, "deepstack_visual_indexes": [0]}, **_sections(12, 10, 10), **EXPERTS}, PIXELS
    ),
    "gemma3": Case(
        {
            "vision_config": {**SIGLIP, "image_size": 224, "patch_size": 14},
            "mm_tokens_per_image": 64,
            "sliding_window": 48,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 64,
        },
        {},
        clips=False,
    ),
    "mistral3": Case(
        {"text_config": shape("ministral3", *DECODER), "vision_config": {**SIGLIP, "patch_size": 14}},
        {"size": {"longest_edge": 280}},
        clips=False,
    ),
}


def families(plan: BenchPlan) -> Iterator[Result]:
    """Checks each family's logprobs, in each dtype."""
    for family, case in CASES.items():
        with folder_with({**shape(family, *DECODER), **case.config}) as folder:
            prompts = _prompts(_write_checkpoint(folder, case), case)
            expected = _generate(folder, prompts, device="cpu", kernels="reference")
            for dtype in plan.dtypes if plan.device == "cpu" else ("float32", plan.dtypes[0]):
                error = worst_difference(expected, _generate(folder, prompts, device=plan.device, dtype=dtype))
                yield verdict(f"{family} against the CPU, {dtype}", error, LOGPROB_TOLERANCE[dtype])


def _write_checkpoint(folder: Path, case: Case) -> Processor:
    """Writes a case's preprocessor config, tokenizer and random weights, and returns its processor."""
    (folder / "preprocessor_config.json").write_text(json.dumps(case.preprocessing))
    model = ResolvedModel.of(EngineConfig(model=str(folder)))
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.add_special_tokens([*model.processor.slot_tokens, *model.processor.bidirectional_tokens, "<im_col>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_weights(folder, {**model.model_config.shapes, **model.measure_tower(case.stored)[0]})
    return model.processor


def _prompts(processor: Processor, case: Case) -> list[dict[str, Any]]:
    """Returns a text prompt, one with a picture, and one with a clip if the case has clips. They run together."""
    frames = np.random.default_rng(0).integers(0, 256, (3, 6, 10, 3), np.uint8).repeat(33, axis=1).repeat(31, axis=2)
    media = {"image": frames[0], **({"video": frames} if case.clips else {})}
    asked = [{"prompt": f"See {processor.placeholders[m]}?", "multi_modal_data": {m: media[m]}} for m in media]
    return [{"prompt": "Only text"}, *asked]


def _generate(folder: Path, prompts: list[dict[str, Any]], **settings: Any) -> list[RequestOutput]:
    llm = LLM(folder, max_model_len=CONTEXT, max_num_batched_tokens=100, kv_cache_memory_bytes=2**24, **settings)
    with no_accidental_waits(settings["device"] == "cuda"):
        return llm.generate(prompts, FORCED, use_tqdm=False)
