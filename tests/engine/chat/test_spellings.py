import copy

import pytest

from engine import InvalidRequest
from engine.chat.messages import check_messages
from engine.chat.spellings import respell_messages
from tests.checkpoints import CHATML

TEXT, URL = {"type": "text", "text": "Hi"}, "data:image/png;base64,AAAA"


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    "parts",
    [
        ["Hi"],
        [{"text": "Hi"}],
        [{"type": "input_text", "text": "Hi"}],
        [{"type": "output_text", "text": "Hi", "annotations": []}],
        [{"type": "thinking", "thinking": "Hi", "closed": True}],
        [{"type": "tool_reference", "name": "Hi"}],
        [{"type": "text", "text": None}, TEXT],
    ],
)
def test_every_spelling_of_text_gives_the_same_prompt(harness, parts):
    builder, given = harness.builder(CHATML), copy.deepcopy(parts)
    assert builder.from_chat(said(*parts, "there")) == builder.from_chat(said(TEXT, TEXT | {"text": "there"}))
    assert parts == given


def test_a_refusal_is_the_text_of_a_turn_without_content(harness):
    chat = [*said("?"), {"role": "assistant", "content": None, "refusal": "I won't."}, *said("Why?")]
    assert "I won't." in harness.builder(CHATML).from_chat(chat).text


@pytest.mark.parametrize(
    ("part", "usual"),
    [
        ({"image_url": URL}, {"type": "image_url", "image_url": URL}),
        ({"video_url": {"url": URL}, "uuid": "a"}, {"type": "video_url", "video_url": {"url": URL}}),
        (
            {"type": "input_image", "image_url": URL, "detail": "low"},
            {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        ),
        ({"type": "input_image", "image_url": None, "file_id": "f"}, {"type": "file", "file": {"file_id": "f"}}),
    ],
)
def test_media_get_their_usual_spelling(part, usual):
    assert respell_messages(said(part)) == respell_messages(said(usual)) == said(usual)


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"audio_url": URL}, "not 'audio_url'"),
        ({"type": "input_audio", "input_audio": {}}, "not 'input_audio'"),
        ({"image_embeds": "AAAA", "uuid": "a"}, "not 'image_embeds'"),
        ({"type": "image_url", "image_url": None, "uuid": "a"}, r"content\[0\].image_url must be"),
        ({"type": ["text"]}, "type must be"),
        ({"type": "text", "txt": "Hi"}, "text must be a string"),
        ({}, "type must be"),
    ],
)
def test_other_parts_are_refused_by_name(part, named):
    with pytest.raises(InvalidRequest, match=named):
        check_messages(respell_messages(said(part)))
