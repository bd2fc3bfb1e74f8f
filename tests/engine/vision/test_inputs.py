"""What a model is shown for a request, and what is refused."""

import re
import weakref

import numpy as np
import pytest
from PIL import ExifTags, Image

from engine import LLM, InvalidConfig, InvalidRequest
from tests.engine.vision.asking import (
    ADAPTERS,
    FAMILIES,
    FILMING,
    SCORED,
    ask,
    placeholders_in,
    processor_of,
    prompt_of,
    raw_prompt,
    slots_of,
    tiles_of,
    tokenizer_of,
)
from tests.media import clip, data_url, encoded, picture
from tests.vision import part, user

SMALL, LARGE = picture(60, 40), picture(900, 600)
FRAMES = [picture(64, 48, seed) for seed in range(10)]


def file(content):
    return {"type": "image_url", "image_url": {"url": data_url(content)}}


def refusal(call, *arguments, **options):
    with pytest.raises(InvalidRequest) as caught:
        call(*arguments, **options)
    return caught.value


def filmed_prompt(llm, video, **options):
    given = {"prompt": processor_of(llm).placeholders["video"], "multi_modal_data": {"video": video}}
    return llm._build({**given, "mm_processor_kwargs": options}).complete()


@pytest.mark.parametrize("family", FAMILIES)
def test_typed_markers_stay_text_and_a_real_picture_keeps_its_slots(llm_of, family):
    llm = llm_of(family)
    processor, tokenizer = processor_of(llm), tokenizer_of(llm)
    typed = " ".join([*processor.markers, *processor.placeholders.values(), *processor.slot_tokens, "<|im_end|>"])
    plain, prompt = prompt_of(llm, "a", SMALL, "b"), prompt_of(llm, typed, SMALL, typed)
    assert slots_of(prompt) == placeholders_in(llm, prompt.token_ids)
    assert len(slots_of(prompt)) == len(slots_of(plain)) > 0
    assert tokenizer.decode(prompt.token_ids, skip_special_tokens=True).count(typed.strip()) == 2
    assert not placeholders_in(llm, prompt_of(llm, typed).token_ids)
    (start, end), (plain_start, plain_end) = prompt.without_pixels().media[0].characters, plain.media[0].characters
    assert prompt.text[start:end] == plain.text[plain_start:plain_end] in [*processor.markers, ""]
    assert prompt.text[:start].count(typed.strip()) == (start < end)


def test_the_model_sees_the_pixels_that_a_viewer_shows(llm_of):
    llm, exif = llm_of("qwen3_vl"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey = SMALL.convert("L")
    ink = Image.new("RGBA", SMALL.size)
    ink.putalpha(grey)
    for content, shown in [
        (encoded(SMALL.transpose(Image.Transpose.ROTATE_90), exif=exif), SMALL),
        (encoded(SMALL, exif=b"Exif\0\0garbage"), SMALL),
        (encoded(ink), grey.point(lambda value: 255 - value)),
        (encoded(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), grey),
        (encoded(SMALL.convert("CMYK"), "TIFF"), SMALL),
    ]:
        assert ask(llm, file(content)).outputs == ask(llm, shown.convert("RGB")).outputs
    assert ask(llm, grey).outputs != ask(llm, SMALL).outputs


@pytest.mark.parametrize("family", ADAPTERS)
def test_odd_sizes_are_resized_and_what_is_no_picture_is_refused_by_name(llm_of, family):
    llm = llm_of(family)
    for content in (b"no picture", encoded(LARGE)[:2000]):
        error = refusal(ask, llm, "What?", file(content))
        assert error.param == "messages[0].content[1]" and error.message.startswith(error.param)
    for size in [(1, 1), (300, 5)]:
        (output,) = ask(llm, part(picture(*size), detail="low")).outputs
        assert output.finish_reason == "length" and np.isfinite(output.cumulative_logprob)


@pytest.mark.parametrize("family", ["glm4v", "minicpm-v-4", "minicpmv4_6"])
def test_a_picture_that_is_too_thin_for_a_family_is_refused(llm_of, family):
    assert "201 by 1 pixels" in refusal(ask, llm_of(family), picture(201, 1)).message


@pytest.mark.parametrize("frames", [1, 2, 3])
@pytest.mark.parametrize("family", FILMING)
def test_the_shortest_clips_are_answered(llm_of, family, frames):
    llm, content = llm_of(family), [clip(frames, fps=1), "What?"]
    shown = [frame for tile in tiles_of(prompt_of(llm, *content)) for frame in tile.frames]
    paired = family in ("qwen2_5_vl", "qwen3_vl", "glm4v")
    wanted = 2 if (family, frames) == ("qwen2_5_vl", 3) else frames  # its own code drops an odd frame
    assert len(set(shown)) == wanted
    assert shown[wanted:] == shown[wanted - 1 : wanted] * (paired and wanted % 2)
    assert np.isfinite(ask(llm, *content).outputs[0].cumulative_logprob)


@pytest.mark.parametrize(
    ("family", "stamp", "expected"),
    [
        ("smolvlm", r"from 00:(\d+)", ["00", "04", "08", "12"]),
        ("qwen3_vl", r"<([\d.]+) seconds", ["2.0", "10.0"]),
        ("molmo2", r"([\d.]+) <frame_start>", ["0.0", "4.0", "8.0", "12.0"]),
        ("glm4v", r"end_of_image\|>(\d+)", ["0", "8"]),
    ],
)
def test_timestamps_are_real_when_a_clip_has_fewer_frames_than_are_wanted(llm_of, family, stamp, expected):
    llm = llm_of(family)
    picked = (FRAMES[:4], {"fps": 30, "total_num_frames": 480, "frames_indices": [0, 120, 240, 360]})
    for prompt in (prompt_of(llm, clip(4, fps=0.25), num_frames=200), filmed_prompt(llm, picked)):
        assert re.findall(stamp, tokenizer_of(llm).decode(prompt.token_ids, skip_special_tokens=False)) == expected


@pytest.mark.parametrize("family", FILMING)
def test_frames_that_the_caller_picked_are_all_shown_and_a_whole_clip_is_sampled(llm_of, family):
    def shown(video, **options):
        return len({frame for tile in tiles_of(filmed_prompt(llm, video, **options)) for frame in tile.frames})

    llm = llm_of(family)
    assert shown(FRAMES) == shown(np.stack(FRAMES), fps=30) == 10
    assert shown((FRAMES, {"fps": 10})) <= 4
    assert shown(FRAMES, num_frames=2) == 2
    assert "Set num_frames" in refusal(shown, np.zeros((769, 1, 1, 3), np.uint8)).message


@pytest.mark.parametrize("family", [family for family in ADAPTERS if family != "gemma3"])  # whose size is fixed
def test_a_low_detail_is_cheaper_for_its_own_part_only(llm_of, family):
    llm, low = llm_of(family), part(LARGE, detail="low")
    cheap, usual, high = (prompt_of(llm, one).media[0] for one in (low, LARGE, part(LARGE, detail="high")))
    assert len(cheap.slots) <= len(usual.slots) / 3 and high == usual
    if family != "molmo-7b-d":
        assert [item.digest for item in prompt_of(llm, low, LARGE).media] == [cheap.digest, usual.digest]


def test_a_low_detail_gives_gemma_no_crops(llm_of):
    prompt = prompt_of(llm_of("gemma3"), part(LARGE, detail="low"), LARGE, do_pan_and_scan=True)
    assert [len(item.tiles) for item in prompt.media] == [1, 3]


def test_a_low_detail_within_the_fewest_pixels_is_one_token(llm_of):
    assert len(slots_of(prompt_of(llm_of("qwen2_5_vl"), part(SMALL, detail="low"), max_pixels=1))) == 1


@pytest.mark.parametrize(
    ("family", "name", "allowed", "refused"),
    [
        ("smolvlm", "do_image_splitting", [True, False], [1, "no"]),
        ("smolvlm", "size.longest_edge", [1, 4096], [0, 4097, 2.5]),
        ("smolvlm", "num_frames", [1, 256], [0, 257]),
        ("molmo-7b-d", "max_crops", [1, 36], [0, 37, True]),
        ("minicpm-v-4", "max_slice_nums", [1, 36], [0, 37, "2"]),
        ("minicpm-v-4", "num_frames", [1, 540], [541]),
        ("minicpm-v-4.5", "temporal_ids", [[[-1]], [[2**20]]], [[0], [[]], [[-2]], [[0] * 7], [[0], [1]]]),
        ("gemma3", "do_pan_and_scan", [True, False], [1]),
        ("gemma3", "pan_and_scan_max_num_crops", [1, 36], [0, 37]),
        ("mistral3", "size.longest_edge", [1, 790], [0, 791]),
        ("molmo2", "max_crops", [1, 36], [0, 37]),
        ("molmo2", "num_frames", [1, 384], [385]),
        ("minicpmv4_6", "downsample_mode", ["4x", "16x"], ["8x", 4, ["4x"]]),
        ("minicpmv4_6", "fps", [0.001, 120], [0]),
        ("qwen2_5_vl", "max_pixels", [1, 2**28], [0, 2**28 + 1]),
        ("qwen3_vl", "fps", [0.001, 120], [0, 121, float("nan"), [2]]),
        ("glm4v", "size.shortest_edge", [1, 2**28], [-1]),
        ("glm4v", "num_frames", [1, 768], [769]),
    ],
)
def test_an_option_works_at_its_bounds_and_is_refused_by_name_past_them(llm_of, family, name, allowed, refused):
    def plan(value):
        outer, _, inner = name.partition(".")
        options = {outer: {inner: value} if inner else value}
        return llm._prompts.plan_chat([user(item)], mm_processor_kwargs=options)

    llm, item = llm_of(family), clip(5) if name in ("fps", "num_frames") else picture(200, 4)
    assert all(slots_of(plan(value).prompt) for value in allowed)
    assert {refusal(plan, value).param for value in refused} == {f"mm_processor_kwargs.{name}"}


def test_an_option_of_another_family_is_refused_with_this_ones(llm_of, llm):
    assert "max_slice_nums, use_image_id" in refusal(ask, llm_of("minicpm-v-4"), SMALL, temporal_ids=[[0]]).message
    assert refusal(ask, llm, "Text", max_crops=1).param == "mm_processor_kwargs"


def test_too_many_items_are_refused_by_the_first_that_is_too_many(folder_of, llm_of, llm):
    limited = LLM(folder_of("smolvlm"), limit_mm_per_prompt={"image": 2, "audio": 0})
    assert limited.engine.info.media_limits == {"image": 2, "video": 8}
    turns = [user(SMALL, SMALL), {"role": "assistant", "content": "Two."}, user("And", SMALL)]
    assert refusal(limited.chat, turns).message.startswith("messages[2].content[1] is a picture")
    assert "at most 1" in refusal(ask, llm_of("molmo-7b-d"), SMALL, SMALL).message
    assert "takes none" in refusal(ask, llm_of("molmo-7b-d"), clip(1)).message
    assert "only text" in refusal(ask, llm, SMALL).message
    with pytest.raises(InvalidConfig, match="images"):
        LLM(folder_of("smolvlm"), limit_mm_per_prompt={"images": 2})


def test_with_every_modality_off_there_is_no_tower_and_text_is_answered_as_before(folder_of, llm_of):
    blind = LLM(folder_of("qwen3_vl"), limit_mm_per_prompt={"image": 0, "video": 0})
    assert blind.engine._model.tower is None
    assert ask(blind, "Why?").outputs == ask(llm_of("qwen3_vl"), "Why?").outputs
    assert "only text" in refusal(ask, blind, SMALL).message


def test_a_prompt_that_only_its_media_make_too_long_is_refused_with_both_numbers(folder_of, llm_of):
    length = len(prompt_of(llm_of("glm4v"), LARGE).token_ids)
    error = refusal(ask, LLM(folder_of("glm4v"), max_model_len=length), LARGE)
    assert error.code == "context_length_exceeded" and re.findall(r"\d+", error.message) == [str(length)] * 2
    assert len(ask(LLM(folder_of("glm4v"), max_model_len=length + 1), LARGE).outputs[0].token_ids) == 1


def test_a_data_url_is_held_to_the_limit_of_its_modality_before_it_is_decoded(llm_of, monkeypatch):
    monkeypatch.setattr("engine.media.limits.MAX_PICTURE_BYTES", 100)
    assert "limit of 100 bytes" in refusal(ask, llm_of("glm4v"), SMALL).message
    assert prompt_of(llm_of("glm4v"), clip(2)).media


def test_every_offline_form_of_a_picture_gives_the_answer_of_the_chat(llm_of):
    llm, array = llm_of("qwen2_5_vl"), np.array(SMALL)
    chat = ask(llm, SMALL, "What?")
    forms = [SMALL, [SMALL], (SMALL,), array, array[None], encoded(SMALL), data_url(encoded(SMALL))]
    prompts = [{"prompt": chat.prompt, "multi_modal_data": {"image": form, "video": None}} for form in forms]
    assert [result.outputs for result in llm.generate(prompts, SCORED, use_tqdm=False)] == [chat.outputs] * len(forms)


def test_every_offline_form_of_a_clip_is_one_clip(llm_of):
    llm, two = llm_of("qwen3_vl"), FRAMES[:2]
    forms = [two, tuple(two), [two], np.stack(two), np.stack(two)[None], (two, None), [(np.stack(two), {"fps": 2})]]
    assert len({filmed_prompt(llm, form) for form in forms}) == 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"multi_modal_data": junk}, "multi_modal_data") for junk in (SMALL, np.zeros((2, 2)), [], {"audio": b""})),
        *(({"multi_modal_data": {"image": junk}}, "multi_modal_data.image[0]") for junk in (5, "a.png", {}, [None])),
        *(({"multi_modal_data": {"video": junk}}, "multi_modal_data.video[0]") for junk in (5, SMALL, (FRAMES, 2), ())),
        ({"multi_modal_data": {"image": [SMALL, SMALL]}}, "prompt"),
        ({"multi_modal_data": {"image": SMALL}, "prompt_token_ids": [1]}, "prompt"),
        ({"mm_processor_kwargs": [1]}, "mm_processor_kwargs"),
    ],
)
def test_offline_junk_is_refused_by_name(llm_of, fields, param):
    assert refusal(llm_of("qwen3_vl").generate, {"prompt": "<|image_pad|>", **fields}).param == param


def test_prompts_that_wait_hold_no_copies_of_their_pictures(llm_of, monkeypatch):
    """Pillow's memory isn't traced, so its images are counted."""
    llm, alive, create = llm_of("qwen3_vl"), weakref.WeakValueDictionary(), Image.Image.__init__
    monkeypatch.setattr(Image.Image, "__init__", lambda image: alive.update({id(image): image}) or create(image))
    media = [{"image": form} for form in (SMALL, np.array(SMALL), encoded(SMALL))]
    prompts = [llm._build({"prompt": "<|image_pad|>", "multi_modal_data": given}) for given in media]
    assert not alive
    assert len({planned.complete().media[0].tiles for planned in prompts}) == 1


def test_a_raw_prompt_takes_each_modalitys_items_in_the_order_of_its_markers(llm_of):
    llm = llm_of("qwen2_5_vl")
    prompt = raw_prompt(llm, "<|image_pad|><|video_pad|><|image_pad|>", video=FRAMES[:2], image=[LARGE, SMALL])
    assert [item.modality for item in prompt.media] == ["image", "video", "image"]
    assert prompt.media[0].length > prompt.media[2].length
    assert slots_of(prompt) == list(range(len(prompt.token_ids)))
