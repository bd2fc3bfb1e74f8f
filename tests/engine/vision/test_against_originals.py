"""Prompt ids must be equal, and logprobs close, to what each family's own code gives."""

import json
from dataclasses import replace

import pytest
from PIL import Image

from engine import LLM, SamplingParams
from engine.checkpoints.hub import fetch_weights, find_checkpoint
from tests.media import clip, picture
from tests.templates import ALL
from tests.vision import (
    FIXTURES,
    IN_TRANSFORMERS,
    REMOTE,
    SMOLVLM2,
    WITH_QWEN3S_TOWER,
    WITHOUT_CLIPS,
    Oracle,
    make_vision_checkpoint,
    part,
    user,
)

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=20, ignore_eos=True)
CASES = [
    (family, case)
    for family in REMOTE
    for path in sorted((FIXTURES / family).glob("*cases.json"))
    for case in json.loads(path.read_text())
]
QUESTIONS = {
    "text": lambda: ["What is this?"],
    "a picture": lambda: [picture(330, 250), "What is this?"],
    "a picture too large for one chunk": lambda: ["What is this?", picture(1000, 700)],
    "two pictures": lambda: ["One", picture(90, 200), picture(300, 5, seed=1), "and two?"],
    "a tiny picture": lambda: [picture(1, 1), "What is this?"],
    "a clip": lambda: [clip(47, (120, 80), fps=10), "What happens?"],
    "a long clip": lambda: ["What happens?", clip(65, (64, 96), fps=5, format="webm")],
}
UNANSWERED = {(family, question) for family in WITHOUT_CLIPS for question in ("a clip", "a long clip")}
UNANSWERED.add(("mistral3", "a tiny picture"))  # transformers fails on a picture of one token
SMALL_CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 5}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 128.0, "original_max_position_embeddings": 32}
OLMO = {"qk_norm_type": "olmo", "norm_after": True, "rope_parameters": YARN, "rope_scaling_layers": [1]}
MINISTRAL = {"model_type": "ministral3", "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.3}}
PROJECTOR = {"multimodal_projector_bias": True, "vision_feature_layer": -2, "tie_word_embeddings": True}
FORMS = {
    "Molmo2 on OLMo 3": ("molmo2", OLMO),
    "Molmo2 with biases, under transformers' names": ("molmo2", {"original_names": False, "attention_bias": True}),
    "MiniCPM-V 4.6 on Qwen3": ("minicpmv4_6", {"model_type": "qwen3"}),
    "Gemma 3 with spare patches, under transformers' names": ("gemma3", {"original_names": False, "side": 122}),
    "Qwen3.5 whose default sections pass its heads": ("qwen3_5", {"rope": {"partial_rotary_factor": 0.75}}),
    "Ministral 3": ("mistral3", {**MINISTRAL, "tower_act": "gelu", "top": PROJECTOR, "original_names": False}),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def ask(llm, content, **options):
    """The answer holds no placeholder, for which transformers would want features."""
    size = llm.engine.info.vocab_size
    params = replace(SCORED, logit_bias=dict.fromkeys(range(size - 6, size), -100))
    return llm.chat([user(*content)], params, use_tqdm=False, mm_processor_kwargs=options)[0]


@pytest.mark.parametrize(("family", "case"), CASES, ids=[f"{family} {case['name']}" for family, case in CASES])
def test_families_that_ship_their_own_code(llm_of, family, case):
    def loaded(given):
        return given if given["type"] == "text" else part(Image.open(FIXTURES / given["image_url"]["url"]))

    messages = [m if isinstance(m["content"], str) else user(*map(loaded, m["content"])) for m in case["messages"]]
    options = {name: case.get(name) for name in ("mm_processor_kwargs", "chat_template_kwargs")}
    (result,) = llm_of(family).chat(messages, SCORED, use_tqdm=False, **options)
    assert result.prompt_token_ids == case["prompt_token_ids"]
    assert result.outputs[0].token_ids == case["output_token_ids"]
    for ours, theirs in zip(result.outputs[0].logprobs, case["logprobs"], strict=True):
        assert {token: ours[token].logprob for token, _ in theirs} == pytest.approx(dict(theirs), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "question"),
    [
        *((f, q) for f in IN_TRANSFORMERS for q in QUESTIONS if (f, q) not in UNANSWERED),
        *((f, q) for f in WITH_QWEN3S_TOWER for q in ("two pictures", "a clip")),
    ],
)
def test_families_that_transformers_implements(llm_of, oracle_of, family, question):
    content, oracle = QUESTIONS[question](), oracle_of(family)
    sampling = {"fps": 2} if family == "qwen2_5_vl" and "clip" in question else {}  # it has no default of its own
    assert oracle.worst_error(oracle.inputs(content, **sampling), ask(llm_of(family), content)) < 2e-4


@pytest.mark.parametrize(
    ("family", "question", "options"),
    [
        ("idefics3", "two pictures", {}),
        ("smolvlm", "a picture", {"do_image_splitting": False}),
        ("smolvlm", "a picture", {"size": {"longest_edge": 150}}),
        ("smolvlm", "a clip", {"fps": 3, "num_frames": 9}),
        ("qwen2_5_vl", "a picture", {"size": {"shortest_edge": 200_000, "longest_edge": 300_000}}),
        ("qwen2_5_vl", "a long clip", {"fps": 0.7}),
        ("qwen3_vl", "a long clip", {"fps": 0.6}),
        ("glm4v", "a picture", {"size": {"shortest_edge": 100, "longest_edge": 40_000}}),
        ("glm4v", "a long clip", {"fps": 0.6}),
        ("gemma3", "a picture too large for one chunk", {"do_pan_and_scan": True}),
        ("gemma3", "two pictures", SMALL_CROPS),
        ("gemma3", "a picture", {"do_pan_and_scan": True}),  # which is too small for crops
        ("gemma3", "a picture", {**SMALL_CROPS, "pan_and_scan_min_ratio_to_activate": 1.5}),
        ("gemma3", "two pictures", {**SMALL_CROPS, "pan_and_scan_max_num_crops": 1}),
        ("mistral3", "a picture", {"size": {"longest_edge": 100}}),
        ("molmo2", "a picture", {"max_crops": 2}),
        ("molmo2", "a clip", {"num_frames": 3}),
        ("minicpmv4_6", "a picture", {"max_slice_nums": 1, "use_image_id": False}),
        ("minicpmv4_6", "two pictures", {"downsample_mode": "4x"}),
        ("minicpmv4_6", "a clip", {"downsample_mode": "4x"}),
    ],
)
def test_options_mean_what_they_mean_to_transformers(llm_of, oracle_of, family, question, options):
    content, oracle = QUESTIONS[question](), oracle_of(family)
    for_the_model = {name: options[name] for name in options.keys() & {"downsample_mode"}}
    inputs = {**oracle.inputs(content, **options), **for_the_model}
    assert oracle.worst_error(inputs, ask(llm_of(family), content, **options)) < 2e-4


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_a_family(tmp_path, form):
    family, changes = FORMS[form]
    oracle, content = Oracle(make_vision_checkpoint(tmp_path, family, **changes)), QUESTIONS["two pictures"]()
    llm = LLM(tmp_path, device="cpu", max_num_batched_tokens=50)
    assert llm.engine.info.route == "own" and oracle.worst_error(oracle.inputs(content), ask(llm, content)) < 2e-4


@pytest.mark.parametrize(
    ("family", "template"), [("gemma3", "gemma3"), ("mistral3", "mistral_medium_3_5"), ("qwen3_5", "qwen3_5_think")]
)
def test_a_published_template_puts_pictures_where_transformers_does(llm_of, oracle_of, family, template):
    llm, oracle, content = llm_of(family), oracle_of(family), QUESTIONS["two pictures"]()
    parts = [{"type": "text", "text": one} if isinstance(one, str) else {"type": "image"} for one in content]
    chat = [{"role": "user", "content": parts}]
    text = oracle.processor.apply_chat_template(chat, ALL[template], add_generation_prompt=True)
    expected = oracle.processor(text=[text], images=[content[1:3]], return_tensors="pt")["input_ids"][0].tolist()
    options = {"chat_template": ALL[template], "use_tqdm": False}
    assert llm.chat([user(*content)], replace(SCORED, max_tokens=1), **options)[0].prompt_token_ids == expected


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_the_reference_kernels_which_a_gpu_uses_for_towers(folder_of, oracle_of, family):
    llm, oracle = LLM(folder_of(family), device="cpu", kernels="reference"), oracle_of(family)
    content = QUESTIONS["two pictures"]()
    assert oracle.worst_error(oracle.inputs(content), ask(llm, content)) < 2e-4


@pytest.mark.parametrize(("family", "clips"), [("qwen3_vl", 1), ("qwen3_5", 1), ("minicpmv4_6", 2)])
def test_a_picture_and_clips_in_one_prompt(llm_of, oracle_of, family, clips):
    content, oracle = [*[clip(30, (96, 64))] * clips, "and", picture(200, 130), "differ how?"], oracle_of(family)
    assert oracle.worst_error(oracle.inputs(content), ask(llm_of(family), content)) < 2e-4


@pytest.mark.parametrize(
    ("question", "options"),
    [
        (lambda: [picture(320, 240), "What is this?"], {"do_image_splitting": False}),
        slow(lambda: [picture(640, 300), "What is this?"], {"size": {"longest_edge": 1024}}),
        slow(lambda: [picture(320, 240), picture(200, 300, seed=1), "Compare them."], {"do_image_splitting": False}),
        slow(lambda: [clip(21, (160, 120), fps=10), "What happens?"], {}),
    ],
    ids=["a picture", "tiles", "two pictures", "a clip"],
)
def test_smolvlm2_on_its_published_weights(question, options):
    """With few tiles, since each takes transformers seconds."""
    checkpoint = find_checkpoint(SMOLVLM2)
    fetch_weights(SMOLVLM2, checkpoint)
    llm, oracle, content = LLM(checkpoint.folder, device="cpu"), Oracle(checkpoint.folder), question()
    assert oracle.worst_error(oracle.inputs(content, **options), ask(llm, content, **options)) < 2e-3
