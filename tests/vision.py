"""Tiny random vision checkpoints, written by transformers itself, and transformers' own answers on them."""

import io
import json
from pathlib import Path

from tests.checkpoints import SHAPE, make_checkpoint, make_tokenizer, randomise
from tests.engine.models.families import EXPERTS, FAMILIES, GEMMA, QWEN3_5
from tests.media import data_url, encoded

FIXTURES = Path(__file__).parent / "fixtures"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
IN_TRANSFORMERS = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "glm4v", "molmo2", "minicpmv4_6", "gemma3", "mistral3"]
WITH_QWEN3S_TOWER = ["qwen3_5", "qwen3_5_moe", "qwen3_vl_moe"]
WITHOUT_CLIPS = ["molmo-7b-d", "gemma3", "mistral3"]
REMOTE = ["molmo-7b-d", "minicpm-v-2.5", "minicpm-v-2.6", "minicpm-v-4", "minicpm-v-4.5"]

TEXT = {**SHAPE, "num_hidden_layers": 3, "max_position_embeddings": 4096}
TOWER = {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 40, "out_hidden_size": 64}
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
QWEN_MARKERS = ("<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>")
GLM_TOKENS = {
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
}
MOLMO2_TOKENS = "<im_start> <im_end> <im_patch> <im_col> <low_res_im_start> <im_low> <frame_start> <frame_end>"
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
MINICPM_TOKENS = {
    "image_start_token": "<image>",
    "image_end_token": "</image>",
    "slice_start_token": "<slice>",
    "slice_end_token": "</slice>",
    "image_id_start_token": "<image_id>",
    "image_id_end_token": "</image_id>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}


def template(image, video):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ {'image': '"
        + image
        + "', 'video': '"
        + video
        + "'}.get(part.type, part.text) }}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )


def _tokenizer(tokens, **named):
    from transformers import PreTrainedTokenizerFast

    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(list(tokens))
    named |= {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named)


def _bounds(fewest, most):
    return {"size": {"shortest_edge": fewest, "longest_edge": most}}


def _smolvlm(t, family):
    tokenizer = _tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>"])
    tower = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = t.AutoConfig.for_model(
        family,
        text_config={**TEXT, "model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        vision_config={**tower, "image_size": 90, "patch_size": 14},
        scale_factor=3,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    sizes = {"size": {"longest_edge": 270}, "max_image_size": {"longest_edge": 90}}
    given = {"tokenizer": tokenizer, "image_seq_len": 4, "chat_template": template("<image>", "<video>")}
    if family == "idefics3":
        return config, t.Idefics3Processor(t.Idefics3ImageProcessor(**sizes), **given)
    video = t.SmolVLMVideoProcessor(**sizes, video_sampling={"fps": 1, "max_frames": 6})
    return config, t.SmolVLMProcessor(t.SmolVLMImageProcessor(**sizes), video_processor=video, **given)


def _grid_config(t, family, tokens, rope, text=(), **tower):
    tokenizer = _tokenizer(tokens.values())
    rope = {"rope_type": "default", "rope_theta": 100.0, **rope}
    config = t.AutoConfig.for_model(
        family,
        text_config={**TEXT, **dict(text), "vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={**TOWER, **tower},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()},
    )
    return config, tokenizer


def _qwen2(t, family):
    tower = {"fullatt_block_indexes": [1], "tokens_per_second": 2}
    config, tokenizer = _grid_config(t, family, QWEN_TOKENS, {"mrope_section": [2, 3, 3]}, **tower)
    image, video = t.Qwen2VLImageProcessor(**_bounds(3136, 313600)), t.Qwen2VLVideoProcessor(**_bounds(3136, 25088))
    return config, t.Qwen2_5_VLProcessor(image, tokenizer, video, chat_template=template(*QWEN_MARKERS))


def _qwen3(t, family, rope=None):
    is_hybrid = family.startswith("qwen3_5")
    tower = {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}  # which a hybrid's tower ignores
    rope = rope or (QWEN3_5["rope_parameters"] if is_hybrid else {"mrope_section": [4, 2, 2]})
    text = {**(QWEN3_5 if is_hybrid else {}), **(EXPERTS if "moe" in family else {})}
    text |= {"shared_expert_intermediate_size": 40} if family == "qwen3_5_moe" else {}
    config, tokenizer = _grid_config(t, family, QWEN_TOKENS, {**rope, "rope_theta": 100.0}, text, **tower)
    image = t.Qwen2VLImageProcessor(patch_size=16, **_bounds(4096, 409600))
    video = t.Qwen3VLVideoProcessor(**_bounds(4096, 122880))
    return config, t.Qwen3VLProcessor(image, tokenizer, video, chat_template=template(*QWEN_MARKERS))


def _glm(t, family):
    rope = {"mrope_section": [1, 2, 1], "partial_rotary_factor": 0.5}
    config, tokenizer = _grid_config(t, family, GLM_TOKENS, rope, image_size=70)
    image, video = t.Glm4vImageProcessor(**_bounds(6272, 627200)), t.Glm4vVideoProcessor(**_bounds(6272, 940800))
    markers = ("<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>")
    return config, t.Glm4vProcessor(image, tokenizer, video, chat_template=template(*markers))


def _molmo2(t, family, **text):
    """As published, crops are an odd number of patches apart, and the visual tokens lie past the vocabulary."""
    tokenizer = _tokenizer([*MOLMO2_TOKENS.split(), "<|image|>", "<|video|>"])
    heads = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = t.AutoConfig.for_model(
        family,
        text_config={**TEXT, "vocab_size": len(tokenizer) - 10, "additional_vocab_size": 12, **text},
        vision_config={**heads, "head_dim": 24, "num_hidden_layers": 3, "image_size": [98, 98]},
        adapter_config={**heads, "head_dim": 20, "vision_feature_layer": [2, 0], "text_hidden_size": 64},
        image_patch_id=tokenizer.convert_tokens_to_ids("<im_patch>"),
    )
    size = {"height": 98, "width": 98}
    image = t.Molmo2ImageProcessor(size=size, overlap_margins=[1, 1], max_crops=12)
    video = t.Molmo2VideoProcessor(size=size, num_frames=12, do_rescale=True, do_normalize=True)
    return config, t.Molmo2Processor(image, video, tokenizer, chat_template=template("<|image|>", "<|video|>"))


def _minicpm(t, family, **given):
    tokenizer = _tokenizer(MINICPM_TOKENS.values(), extra_special_tokens=MINICPM_TOKENS)
    text = {**TEXT, **(given or {**QWEN3_5, "model_type": "qwen3_5_text"}), "vocab_size": len(tokenizer)}
    tower = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = t.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config={**tower, "image_size": 140, "patch_size": 14},
        insert_layer_id=1,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        tie_word_embeddings=True,
    )
    image = t.MiniCPMV4_6ImageProcessor(scale_resolution=224)
    video = t.MiniCPMV4_6VideoProcessor(scale_resolution=100, max_num_frames=9)
    markers = template("<|image_pad|>", "<|video_pad|>")
    return config, t.MiniCPMV4_6Processor(image, video, tokenizer, chat_template=markers)


def _gemma3(t, family, side=112):
    """A picture is longer than the window."""
    tokenizer = _tokenizer(GEMMA_TOKENS.values(), extra_special_tokens=GEMMA_TOKENS)
    tower = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = t.AutoConfig.for_model(
        family,
        text_config={**TEXT, **GEMMA, "vocab_size": len(tokenizer), "query_pre_attn_scalar": 40},
        vision_config={**tower, "image_size": side, "patch_size": 7, "vision_use_head": False},
        mm_tokens_per_image=64,
        image_token_index=tokenizer.image_token_id,
    )
    image = t.Gemma3ImageProcessor(size={"height": side, "width": side})
    return config, t.Gemma3Processor(image, tokenizer, template("<start_of_image>", ""), image_seq_length=64)


def _mistral3(t, family, tower_act="silu", top=(), **text):
    tokenizer = _tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    tower = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = t.AutoConfig.for_model(
        family,
        text_config={**TEXT, "model_type": "mistral", "sliding_window": None, "vocab_size": len(tokenizer), **text},
        vision_config={**tower, "model_type": "pixtral", "patch_size": 14, "hidden_act": tower_act},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        **{"tie_word_embeddings": False, **dict(top)},
    )
    image = t.PixtralImageProcessor(size={"longest_edge": 790}, patch_size=14)
    return config, t.PixtralProcessor(image, tokenizer, 14, 2, template("[IMG]", ""))


def make_vision_checkpoint(folder, family, *, original_names=True, **changes):
    import transformers

    build = {"smolvlm": _smolvlm, "idefics3": _smolvlm, "qwen2_5_vl": _qwen2, "glm4v": _glm, "gemma3": _gemma3}
    build |= {"molmo2": _molmo2, "minicpmv4_6": _minicpm, "mistral3": _mistral3}
    build |= dict.fromkeys(["qwen3_vl", *WITH_QWEN3S_TOWER], _qwen3)
    config, processor = build[family](transformers, family, **changes)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, save_original_format=original_names)
    processor.save_pretrained(folder)
    return folder


def make_gemma4(folder, **towers):
    """Gemma 4 with experts, whose config is nested beside a vision tower's as the published ones are."""
    family, config = FAMILIES["gemma4 with experts"]
    text = json.loads((make_checkpoint(folder, family, **config) / "config.json").read_text())
    top = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps({**top, "vision_config": {"hidden_size": 48}, **towers}))
    return folder


def user(*content):
    """A message of texts, PIL images, clips as bytes, and ready-made parts."""
    return {"role": "user", "content": [part(item) for item in content]}


def part(item, **fields):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if isinstance(item, bytes):
        return {"type": "video_url", "video_url": {"url": data_url(item, "video/mp4"), **fields}}
    return (
        item
        if isinstance(item, dict)
        else {"type": "image_url", "image_url": {"url": data_url(encoded(item)), **fields}}
    )


class Oracle:
    """transformers' processor and model, in float32."""

    def __init__(self, folder):
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.processor = AutoProcessor.from_pretrained(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, content, **options):
        """For one user message of texts, PIL images and clips."""
        kinds = {str: "text", bytes: "video"}
        parts = [
            {"type": kinds.get(type(item), "image"), "text": item if isinstance(item, str) else ""} for item in content
        ]
        own = self.processor.chat_template  # SmolVLM's processor swaps in another for clips, unless it is given one
        message, source = {"role": "user", "content": parts}, own if "video" in own else None
        text = self.processor.apply_chat_template([message], source, add_generation_prompt=True)
        if images := [item for item in content if type(item) not in kinds]:
            options["images"] = [images]
        if clips := [_decode(item) for item in content if isinstance(item, bytes)]:
            videos, metadata = map(list, zip(*clips, strict=True))
            options |= {"videos": videos, "video_metadata": metadata, "do_sample_frames": True}
        return self.processor(text=[text], return_tensors="pt", **options)

    def worst_error(self, inputs, result):
        """Of the logprobs that we reported, on the tokens that we chose."""
        import torch

        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        output, inputs = result.outputs[0], dict(inputs)
        answer = torch.tensor([output.token_ids[:-1]], dtype=torch.int64)
        for name, more in {
            "input_ids": answer,
            "attention_mask": answer * 0 + 1,
            "mm_token_type_ids": answer * 0,
            "token_type_ids": answer * 0,
        }.items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], more], dim=1)
        count = len(output.token_ids)
        inputs.pop("video_metadata", None)
        with torch.no_grad():
            expected = self.model(**inputs, logits_to_keep=count).logits[0, -count:].log_softmax(-1)
        pairs = zip(expected, output.logprobs, strict=True)
        return torch.tensor([row[i] - one.logprob for row, top in pairs for i, one in top.items()]).abs().max().item()


def _decode(clip):
    import av
    import numpy as np
    from transformers.video_utils import VideoMetadata

    with av.open(io.BytesIO(clip)) as file:
        fps = float(file.streams.video[0].average_rate)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    return frames, VideoMetadata(len(frames), fps=fps, duration=len(frames) / fps)
