"""vLLM's keywords that replace parts of a checkpoint, and those that have no setting here."""

import json
import shutil

import pytest

from engine import LLM, EngineConfig, SamplingParams
from engine.checkpoints.fingerprint import fingerprint
from engine.checkpoints.overrides import with_overrides
from engine.types import InvalidConfig
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.driving import generate, load_reference, random_prompts, worst_logprob_error

SCORED = SamplingParams(seed=1, max_tokens=4, logprobs=20, ignore_eos=True)
CHAT = [{"role": "user", "content": "banana"}]
ROPE = {"rope_type": "default", "rope_theta": 1000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("family", "overrides", "meant"),
    [
        ("llama", {"rope_scaling": YARN}, ROPE | YARN),
        ("llama", {"rope_theta": 50.0}, ROPE | {"rope_theta": 50.0}),
        ("granite", {"rope_parameters": YARN}, ROPE | YARN),  # on the Transformers backend
    ],
)
def test_hf_overrides_give_the_logprobs_of_a_checkpoint_with_that_config(tmp_path, capsys, family, overrides, meant):
    make_checkpoint(tmp_path, family, rope_parameters=dict(ROPE))
    capsys.readouterr()
    results = generate(LLM(tmp_path, device="cpu", hf_overrides=overrides), random_prompts([60]), SCORED)
    assert "\r" not in capsys.readouterr().err
    assert worst_logprob_error(load_reference(tmp_path), results) > 1e-2
    edit_json(tmp_path / "config.json", rope_parameters=meant)
    assert worst_logprob_error(load_reference(tmp_path), results) < 1e-4


@pytest.mark.parametrize(
    ("config", "overrides", "result"),
    [
        (
            {"text_config": {"a": 1, "b": {"c": 2}}},
            {"text_config": {"b": {"d": 3}}},
            {"text_config": {"a": 1, "b": {"c": 2, "d": 3}}},
        ),
        ({"id2label": {"0": "a"}}, {"id2label": {"1": "b"}}, {"id2label": {"1": "b"}}),
        ({"rope_scaling": {"type": "linear"}}, {"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ({"rope_scaling": YARN}, {"rope_scaling": None}, {"rope_scaling": None}),
        ({"rope_parameters": ROPE | YARN}, {"rope_scaling": None}, {"rope_parameters": {"rope_theta": 1000.0}}),
    ],
)
def test_an_inner_config_is_merged_and_other_values_are_replaced(config, overrides, result):
    assert with_overrides(config, overrides) == result


def test_another_tokenizer_brings_its_template_and_is_in_the_fingerprint_by_its_content(tiny, llm, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other", ignore=shutil.ignore_patterns("config.json", "*.safetensors"))

    def take(llm):
        return fingerprint(EngineConfig(model="any"), llm.engine.info, tmp_path / "digests")

    assert take(LLM(tiny, device="cpu", tokenizer=other)) == take(llm)
    edit_json(other / "tokenizer.json", normalizer={"type": "Lowercase"})
    (other / "chat_template.jinja").write_text("{{ messages[0].content | upper }}")
    changed = LLM(tiny, device="cpu", tokenizer=other)
    (result,) = changed.chat(CHAT, SCORED, use_tqdm=False)
    assert (result.prompt, result.prompt_token_ids) == ("BANANA", generate(llm, "banana", SCORED)[0].prompt_token_ids)
    assert take(changed) != take(llm)


def test_the_generation_config_is_the_checkpoints_or_neutral_or_a_folders_under_the_overrides(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=False, top_k=7, max_new_tokens=2)
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 3, "max_new_tokens": 5}))

    def in_force(**settings):
        llm = LLM(folder, device="cpu", **settings)
        (result,) = generate(llm, "one", SamplingParams(max_tokens=9, ignore_eos=True))
        defaults = llm.engine.info.sampling_defaults
        return defaults["temperature"], defaults["top_k"], len(result.outputs[0].token_ids)

    assert in_force(generation_config="auto") == (0, 7, 9)
    assert in_force(generation_config="vllm") == (1, 0, 9)
    assert in_force(generation_config=tmp_path) == (1, 3, 5)
    assert in_force(override_generation_config={"temperature": 0.5, "max_new_tokens": 4}) == (0.5, 7, 4)


def test_a_chats_own_template_variables_win_over_the_defaults(tiny):
    llm = LLM(tiny, device="cpu", chat_template="{{ a }} {{ b }}", default_chat_template_kwargs={"a": 1, "b": 2})
    asked = [None, {"b": False}, {"b": None}]
    prompts = [llm.chat(CHAT, SCORED, use_tqdm=False, chat_template_kwargs=kwargs)[0].prompt for kwargs in asked]
    assert prompts == ["1 2", "1 False", "1 2"]


def test_a_chats_reasoning_effort_wins_over_a_default_that_turns_thinking_off(tiny):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} quickly{% endif %}"
    llm = LLM(tiny, device="cpu", chat_template=template, default_chat_template_kwargs={"enable_thinking": False})
    prompts = [llm.chat(CHAT, SCORED, use_tqdm=False, reasoning_effort=effort)[0].prompt for effort in (None, "high")]
    assert prompts == ["banana quickly", "banana"]


def test_a_needless_keyword_gets_one_line(tiny, caplog):
    llm = LLM(tiny, device="cpu", max_model_len="0.1k", tokenizer_mode="auto", reasoning_parser="qwen3")
    assert llm.engine.info.max_model_len == 100
    assert [line.partition(":")[0] for line in caplog.messages] == [
        "tokenizer_mode is ignored",
        "reasoning_parser is ignored",
    ]


@pytest.mark.parametrize(
    "bad",
    [
        {"max_modle_len": 5},
        {"lora_modules": ["a=b"]},
        {"logits_processors": [print]},
        {"hf_overrides": print},
        {"hf_token": "secret"},
        {"tokenizer": "/"},
        {"generation_config": "/"},
        {"download_dir": 5},
    ],
)
def test_a_keyword_that_cant_be_honoured_is_refused_by_name(tiny, bad):
    with pytest.raises(InvalidConfig, match=min(bad)) as refusal:
        LLM(tiny, device="cpu", **bad)
    assert refusal.value.param in bad and "secret" not in str(refusal.value)
