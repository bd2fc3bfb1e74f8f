"""Truncation keeps a picture whole or drops it whole."""

import pytest

from engine import InvalidRequest
from engine.chat.truncation import Truncation
from tests.engine.vision.asking import placeholders_in, slots_of
from tests.media import picture
from tests.vision import user


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_picture_is_never_cut_through(llm_of, family):
    llm, chat = llm_of(family), [user("First", picture(90, 70, seed=1), "and", picture(90, 70, seed=2), "What?")]
    whole = llm._prompts.from_chat(chat)
    first, second = whole.media
    dropped = first.offset + first.length
    cut = llm._prompts.from_chat(chat, truncation=Truncation(len(whole.token_ids) - dropped))
    assert cut.token_ids == whole.token_ids[dropped:]
    (kept,) = cut.media
    assert (kept.digest, kept.tiles, kept.offset) == (second.digest, second.tiles, second.offset - dropped)
    assert slots_of(cut) == placeholders_in(llm, cut.token_ids)
    assert [offset + dropped for offset, _ in kept.grids] == [offset for offset, _ in second.grids]
    assert cut.text[slice(*kept.characters)] == whole.text[slice(*second.characters)]
    with pytest.raises(InvalidRequest, match=f"Keep at most {first.offset} tokens to drop it, or at least {dropped} "):
        llm._prompts.from_chat(chat, truncation=Truncation(first.offset + 1, "right"))
