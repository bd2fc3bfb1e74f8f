"""Ways in which other engines have failed on these families."""

import gc
import json
import shutil
import tracemalloc
from dataclasses import replace

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from engine import LLM, InvalidRequest, SamplingParams
from engine.chat.prompts import PromptBuilder
from tests.checkpoints import edit_json
from tests.engine.vision.asking import SCORED, ask, placeholders_in, prompt_of, raw_prompt, slots_of, tiles_of
from tests.media import clip, picture
from tests.vision import FIXTURES, REMOTE, user

SMALL = picture(60, 40)
MARKER = "(<image>./</image>)"


def test_molmo_answers_text_alone_and_beside_pictures(folder_of):
    llm = LLM(model=folder_of("molmo-7b-d"), trust_remote_code=True, mm_processor_kwargs={"max_crops": 1})
    (alone,) = llm.generate(prompts=["Hello, my name is"], sampling_params=SCORED)
    seeing = {"prompt": " User: What is this? Assistant:", "multi_modal_data": {"image": SMALL}}
    seen, beside = llm.generate(prompts=[seeing, "Hello, my name is"], sampling_params=SCORED)
    assert (beside.prompt_token_ids, beside.outputs) == (alone.prompt_token_ids, alone.outputs)
    vocabulary = llm.engine.info.vocab_size  # every image token lies past it
    assert max(alone.prompt_token_ids + alone.outputs[0].token_ids) < vocabulary <= max(seen.prompt_token_ids)


def test_molmos_two_embedding_tables_are_rounded_alike_under_int4(folder_of):
    """A token is looked up in one matrix, and a picture's features are added to the embeddings of the second table."""
    llm = LLM(folder_of("molmo-7b-d"), quantization="int4", mm_processor_kwargs={"max_crops": 1})
    (table,), info = llm.engine._model.runner._decoder._embedding.matrices, llm.engine.info
    assert table.outputs == info.vocab_size + info.added_tokens
    assert len(ask(llm, "Why?", SMALL).outputs[0].token_ids) == 4


@pytest.mark.parametrize("start", ["", "<|endoftext|>", "<|image|>", "<|endoftext|><|image|>"])
def test_molmo_has_one_bos_and_then_the_picture_however_a_raw_prompt_starts(llm_of, start):
    llm = llm_of("molmo-7b-d")
    raw = raw_prompt(llm, f"{start} User: Why? Assistant:", image=SMALL)
    assert raw.token_ids == prompt_of(llm, "Why?", SMALL).token_ids


def test_penalties_pass_over_molmos_ids_that_have_no_logit(llm_of):
    """Counted as they are, they would fall on the next sequence's first logits."""
    llm, lowest = llm_of("molmo-7b-d"), dict.fromkeys(range(16), 20)
    penalised = SamplingParams(seed=1, max_tokens=4, logprobs=5, repetition_penalty=2, logit_bias=lowest)
    seeing = {"prompt": "What?", "multi_modal_data": {"image": SMALL}, "mm_processor_kwargs": {"max_crops": 1}}
    other = {**seeing, "prompt": "Why?"}
    alone = [llm.generate(prompt, penalised, use_tqdm=False)[0].outputs for prompt in (seeing, other)]
    assert [result.outputs for result in llm.generate([seeing, other], penalised, use_tqdm=False)] == alone
    assert len(alone[0][0].token_ids) == 4


@pytest.mark.parametrize("family", [family for family in REMOTE if "minicpm" in family])
def test_minicpms_marker_gets_its_slots_whatever_stands_beside_it(llm_of, family):
    """The original code expands the markers in the text, and tokenizes the whole."""
    from transformers import PreTrainedTokenizerFast

    llm, original = llm_of(family), PreTrainedTokenizerFast.from_pretrained(FIXTURES / family)
    slots = 96 if family.endswith("2.5") else 64
    blocks = [f"<image_id>{i}</image_id>" * (slots == 64) + f"<image>{'<unk>' * slots}</image>" for i in range(2)]
    for beside in ["", " ", "\n", "\n\n", "word", "(", ")", ".", " (", "!", "图", "🙂", "<", "1"]:
        prompt = raw_prompt(llm, f"a{beside}{MARKER}{beside}{MARKER}{beside}", image=[SMALL, SMALL])
        assert list(prompt.token_ids) == original.encode(f"a{beside}{blocks[0]}{beside}{blocks[1]}{beside}")
        assert slots_of(prompt) == placeholders_in(llm, prompt.token_ids)
        assert [len(item.slots) for item in prompt.media] == [slots, slots]


def test_two_versions_of_minicpm_in_one_process_each_keep_their_own_preprocessing():
    llms = {family: LLM(FIXTURES / family) for family in ("minicpm-v-2.5", "minicpm-v-4")}
    for family, llm in [*llms.items(), *llms.items()]:
        case = next(c for c in json.loads((FIXTURES / family / "cases.json").read_text()) if c["name"] == "small_image")
        parts = case["messages"][0]["content"]
        result = ask(llm, *(p.get("text") or Image.open(FIXTURES / p["image_url"]["url"]) for p in parts))
        assert result.prompt_token_ids == case["prompt_token_ids"]
        token, logprob = case["logprobs"][0][0]
        assert result.outputs[0].logprobs[0][token].logprob == pytest.approx(logprob, abs=1e-4)


def test_max_slice_nums_holds_for_its_own_request_only(llm_of):
    llm, large = llm_of("minicpm-v-4"), picture(900, 500)
    prompts = [prompt_of(llm, large, "What?", max_slice_nums=most) for most in (1, 2, None, 1)]
    assert [len(tiles_of(prompt)) for prompt in prompts] == [1, 3, 3, 1]
    assert prompts[0].token_ids == prompts[3].token_ids != prompts[1].token_ids


def test_a_thousand_distinct_sets_of_options_leave_memory_flat(llm_of, monkeypatch, tmp_path):
    monkeypatch.setattr("engine.multimodal.layout.CACHE_BYTES", 2**16)
    folder = shutil.copytree(FIXTURES / "minicpm-v-4.5", tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", scale_resolution=28)
    builder = PromptBuilder(replace(llm_of("minicpm-v-4.5").engine.info, folder=str(folder)))
    messages = [user({"type": "image_pil", "image_pil": SMALL})]

    def held_after(numbers):
        for i in numbers:
            builder.from_chat(messages, mm_processor_kwargs={"temporal_ids": [[i]], "max_slice_nums": 1})
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        full = held_after(range(1000, 1100))
        assert held_after(range(2000, 3000)) - full < 30_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("settings", [{"max_num_batched_tokens": 2}, {"max_model_len": 96}], ids=str)
def test_glm_starts_with_little_room_and_answers_a_clip_of_one_frame(folder_of, llm_of, settings):
    content = [clip(1), "What?"]
    assert ask(LLM(folder_of("glm4v"), **settings), *content).outputs == ask(llm_of("glm4v"), *content).outputs


def test_glm_starts_with_video_turned_off(folder_of, llm_of):
    llm = LLM(folder_of("glm4v"), limit_mm_per_prompt={"video": 0})
    assert ask(llm, SMALL, "What?").outputs == ask(llm_of("glm4v"), SMALL, "What?").outputs
    with pytest.raises(InvalidRequest, match=r"content\[0\] is a clip, and this model takes none"):
        ask(llm, clip(1))


def test_glms_flat_config_means_what_the_nested_one_does(folder_of, llm_of, tmp_path):
    """As it was first published: the decoder's fields at the top, and rope's in their older places."""
    folder = shutil.copytree(folder_of("glm4v"), tmp_path / "flat")
    nested = json.loads((folder / "config.json").read_text())
    text = nested.pop("text_config")
    rope = text.pop("rope_parameters")
    older = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor")}
    older["rope_scaling"] = {"type": "default", "mrope_section": rope["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(text | nested | older))
    assert ask(LLM(folder), SMALL, "What?").outputs == ask(llm_of("glm4v"), SMALL, "What?").outputs


def test_a_qwen3_5_fine_tune_whose_tensors_were_saved_too_deep_answers_the_same(folder_of, llm_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen3_5"), tmp_path / "tuned")
    tensors = {
        name.replace("language_model.", "language_model." * 3).replace("visual.", "language_model.visual."): one.clone()
        for name, one in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    content = ["What is this?", picture(70, 50)]
    assert ask(LLM(folder, device="cpu"), *content).outputs == ask(llm_of("qwen3_5"), *content).outputs
