"""A truncated prompt has the tokens that the whole one has at the kept end."""

import random
import shutil
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, processors

from engine import InvalidRequest, SamplingParams
from engine.chat.prompts import PromptBuilder
from engine.chat.truncation import Truncation

WORDS = ["river", " the", " ", "\n\n", "é", "🙂", "<|im_end|>", "1,204", "aaaa", "."]


@pytest.fixture(scope="module")
def builder(llm):
    return PromptBuilder(replace(llm.engine.info, max_model_len=2**20))


@pytest.mark.parametrize("seed", range(20))
def test_text_ids_and_chats_keep_the_end_that_was_asked_for(builder, seed):
    chooser = random.Random(seed)
    text, count = "".join(chooser.choices(WORDS, k=chooser.choice([3, 100, 5000]))), chooser.choice([1, 7, 300])
    chat = [{"role": "user", "content": text}]
    for side, kept in (("left", slice(-count, None)), ("right", slice(count))):
        truncation, whole = Truncation(count, side), builder.from_text(text).token_ids
        assert builder.from_text(text, truncation=truncation).token_ids == whole[kept]
        assert builder.from_ids(whole, truncation).token_ids == whole[kept]
        cut = builder.from_chat(chat, truncation=truncation)
        assert cut.token_ids == builder.from_chat(chat).token_ids[kept]
        assert cut.text == builder.to_text(cut.token_ids)


def test_the_tokens_that_the_tokenizer_adds_are_kept(llm, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("A $0 B", special_tokens=[("A", 1), ("B", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    builder, text = PromptBuilder(replace(llm.engine.info, folder=str(folder))), "One river, and two. " * 9
    for side in ("left", "right"):
        tokenizer.enable_truncation(5, direction=side)
        assert list(builder.from_text(text, truncation=Truncation(5, side)).token_ids) == tokenizer.encode(text).ids
    for kept, own in ((Truncation(5), range(1, 4)), (Truncation(1), range(1))):
        assert builder.text_span(builder.from_text(text, truncation=kept), kept) == own
    chat = [{"role": "user", "content": "?"}]
    assert builder.from_chat(chat, add_special_tokens=True).token_ids == (1, *builder.from_chat(chat).token_ids, 2)


def test_text_far_past_the_context_is_truncated_without_being_tokenized(llm, monkeypatch):
    builder, sizes = PromptBuilder(llm.engine.info), []
    encode = builder._escaper.encode
    monkeypatch.setattr(
        builder._escaper,
        "encode",
        lambda texts, *more, **how: sizes.extend(map(len, texts)) or encode(texts, *more, **how),
    )
    assert builder.from_text("word " * 10**6 + "The end.", truncation=Truncation(20)).text.endswith("word The end.")
    assert sum(sizes) < 10_000


def test_minus_one_leaves_room_for_an_answer_and_too_many_is_refused():
    assert [Truncation.asked(-1, None, 64, answers=answers).tokens for answers in (True, False)] == [63, 64]
    for bad in (0, -2, 65, True):
        with pytest.raises(InvalidRequest, match="truncate_prompt_tokens must be"):
            Truncation.asked(bad, None, 64)


def test_offline_it_is_asked_for_in_tokenization_kwargs(llm):
    options = {"sampling_params": SamplingParams(max_tokens=1), "use_tqdm": False}
    asked = {"truncate_prompt_tokens": 3, "truncation_side": "right"}
    assert llm.generate([5, 6, 7, 8], tokenization_kwargs=asked, **options)[0].prompt_token_ids == [5, 6, 7]
    chat = [{"role": "user", "content": "word " * 10**5}]
    (result,) = llm.chat(chat, tokenization_kwargs={"truncate_prompt_tokens": -1}, **options)
    assert len(result.prompt_token_ids) == llm.engine.info.max_model_len - 1
    with pytest.raises(InvalidRequest, match="padding"):
        llm.generate("Hi", tokenization_kwargs={"padding": "max_length"}, **options)
