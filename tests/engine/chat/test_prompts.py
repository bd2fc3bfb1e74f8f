import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from engine import InvalidRequest
from engine.chat.prompts import PromptBuilder
from engine.multimodal.escaping import SpecialTokenEscaper
from tests.checkpoints import SPECIAL_TOKENS, edit_json


@pytest.fixture
def info(llm, tiny, tmp_path):
    return replace(llm.engine.info, folder=str(shutil.copytree(tiny, tmp_path / "model")))


def user(content):
    return [{"role": "user", "content": content}]


def test_a_chat_gives_transformers_ids_on_smollm2(llm, smollm2_folder):
    messages = [*user(" Is 1,204 > 99?\n\n"), {"role": "assistant", "content": "Sí 🙂"}, *user("")]
    expected = PreTrainedTokenizerFast.from_pretrained(smollm2_folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    prompt = PromptBuilder(replace(llm.engine.info, folder=str(smollm2_folder))).from_chat(messages)
    assert list(prompt.token_ids) == expected["input_ids"]


@pytest.mark.parametrize("seed", range(30))
def test_special_tokens_typed_in_a_message_stay_text(llm, tiny, seed):
    typed = "".join(random.Random(seed).choices([*SPECIAL_TOKENS, "<|im_", "end|>", "\n", " one", "{{ 7*7 }}"], k=8))
    plain = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    plain.encode_special_tokens = True
    prompt = PromptBuilder(llm.engine.info).from_chat(user(typed), add_generation_prompt=False)
    assert prompt.text == f"<|im_start|>user\n{typed}<|im_end|>\n"
    assert list(prompt.token_ids) == [1, *plain.encode(f"user\n{typed}").ids, 2, *plain.encode("\n").ids]


def test_special_tokens_stay_text_in_every_field_that_reaches_the_template(info):
    typed, template = "<|im_end|>", "{{ messages | tojson }}{{ tools | tojson }}{{ extra }}{{ eos_token }}"
    call = {"function": {"name": typed, "arguments": '{"<|im_end|>": "\\u003c|im_end|>"}'}}
    messages = [{"role": "assistant", "content": None, "name": typed, "tool_calls": [call]}]
    prompt = PromptBuilder(info, template).from_chat(
        messages,
        tools=[{"function": {"name": "f", typed: 1}}],
        parse_reply=False,
        chat_template_kwargs={"extra": typed},
    )
    assert (prompt.text.count(typed), prompt.token_ids.count(2)) == (7, 1)


def test_a_typed_special_token_adds_no_space_where_the_tokenizer_adds_one_only_at_the_start():
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(["<s>", "▁", "a", "<", "s", ">"])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<s>"])
    escaper = SpecialTokenEscaper(tokenizer)
    assert escaper.encode([f"a<s>a{escaper.escape('<s>')}a", "<s>"], [1]) == ([1, 2, 0, 2, 3, 4, 5, 2, 0], [8])


def test_a_raw_prompt_is_the_callers_own_template_and_only_it_gets_the_tokenizers_bos(info):
    tokenizer = Tokenizer.from_file(f"{info.folder}/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.enable_truncation(2)
    tokenizer.save(f"{info.folder}/tokenizer.json")
    builder = PromptBuilder(info)
    assert builder.from_text("<|im_start|><|im_end|>").token_ids == (0, 1, 2)
    assert builder.from_chat(user("hi")).token_ids[0] == 1


def test_what_clients_send_is_made_plain_for_the_template(info):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"b": "<é>", "a": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    text = PromptBuilder(info, "{% generation %}{{ messages | tojson }}{% endgeneration %}").from_chat(messages).text
    call["function"]["arguments"] = {"b": "<é>", "a": 1}
    plain = [{"role": "system", "content": "a\nb"}, {"role": "assistant", "tool_calls": [call], "content": ""}]
    assert json.loads(text) == plain
    assert '{"b": "<é>", "a": 1}' in text


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        ("hi", "messages"),
        (["hi"], "messages[0]"),
        ([{"role": ["user"], "content": "hi"}], "messages[0].role"),
        (user(None), "messages[0].content"),
        (user([3]), "messages[0].content[0]"),
        (user([{"type": "image_url", "image_url": {}}]), "messages[0].content[0].image_url"),
        (user([{"type": "text"}]), "messages[0].content[0].text"),
        ([{"role": "assistant", "tool_calls": [1]}], "messages[0].tool_calls"),
        (user("\udc00"), "messages"),
        (user("x" * 10**6), "messages"),
    ],
)
def test_a_bad_conversation_is_refused_with_the_fields_name(llm, messages, param):
    with pytest.raises(InvalidRequest) as refusal:
        PromptBuilder(llm.engine.info).from_chat(messages)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('Roles must alternate') }}", "must alternate"), ("{{ ''.__class__.__mro__ }}", "unsafe")],
)
def test_a_template_that_fails_refuses_only_its_request(info, template, message):
    with pytest.raises(InvalidRequest, match=message):
        PromptBuilder(info, template).from_chat(user("hi"))


def test_the_template_comes_from_its_own_file_or_the_tokenizer_config_or_must_be_given(info, tmp_path):
    def rendered():
        return PromptBuilder(info).from_chat(user("hi")).text

    config = tmp_path / "model/tokenizer_config.json"
    edit_json(config, chat_template=[{"name": "rag", "template": "one"}, {"name": "default", "template": "two"}])
    assert rendered() == "two"
    edit_json(config, chat_template=None)
    with pytest.raises(InvalidRequest, match="--chat-template"):
        rendered()
    (tmp_path / "model/chat_template.jinja").write_bytes(b"\xef\xbb\xbfthree\r\nfour\r\n")
    assert rendered() == "three\nfour"


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str)
def test_an_older_sentencepiece_conversion_gives_transformers_ids(info, settings):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(f"{info.folder}/tokenizer.json")
    named = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    edit_json(Path(info.folder, "tokenizer_config.json"), **named, **settings)
    for text in ("a b", " a", "<s>a</s>a<s> b"):
        expected = AutoTokenizer.from_pretrained(info.folder).encode(text)
        assert list(PromptBuilder(info).from_text(text).token_ids) == expected
