"""`max_new_tokens` in generation_config.json, as vLLM takes it."""

import shutil

import pytest

from engine import LLM, LoadError, SamplingParams
from engine.types.messages import Prompt
from inference_site.protocols.openai import chat, completions
from tests.checkpoints import edit_json

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


def with_default(tiny, folder, length):
    edit_json(
        shutil.copytree(tiny, folder / "model") / "generation_config.json", max_new_tokens=length, do_sample=False
    )
    return LLM(folder / "model", device="cpu", max_model_len=40)


@pytest.fixture(scope="module")
def brief(tiny, tmp_path_factory):
    return with_default(tiny, tmp_path_factory.mktemp("brief"), 5)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (CHAT, 5),
        (CHAT | {"max_completion_tokens": 9}, 9),
        (CHAT | {"max_tokens": 0}, 0),
        (CHAT | {"min_tokens": 7}, 7),
        ({"model": "m", "prompt": "Hello"}, 16),
    ],
)
def test_it_is_a_chats_default_and_no_limit(brief, body, expected):
    params = (chat if "messages" in body else completions).parse(body).spec.params
    assert brief.engine.info.resolve_params(Prompt((1,)), params).max_tokens == expected


@pytest.mark.parametrize(
    ("params", "expected"),
    [(None, 5), (SamplingParams(ignore_eos=True), 16), (SamplingParams(max_tokens=None, ignore_eos=True), 39)],
)
def test_offline_it_applies_where_no_settings_are_given(brief, params, expected):
    assert len(brief.generate([[5]], params, use_tqdm=False)[0].outputs[0].token_ids) == expected


def test_a_bad_one_is_refused_by_name(tiny, tmp_path):
    with pytest.raises(LoadError, match=r"generation_config\.json: max_new_tokens must be"):
        with_default(tiny, tmp_path, "many")
