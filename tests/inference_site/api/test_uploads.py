"""Large bodies: what is parsed of them, and what is left of one that is refused."""

import asyncio
import io
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync

from engine import InvalidRequest
from inference_site.api.http.async_intake import AsyncIntake
from inference_site.common.errors import ApiError
from inference_site.media import store
from inference_site.protocols.openai.chat import PROTOCOL
from inference_site.protocols.reading.data_urls import CHUNK, DataUrlReader
from tests.media import data_url, encoded, picture

LONG = "data:image/png;base64," + "ab/c" * 5000
PNG = encoded(picture(40, 30))


def chat(*urls, text="Hi", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"model": "m", "messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]} | fields


def read_whole(raw):
    reader = DataUrlReader(raw)
    body = (parsed := reader.read(PROTOCOL.parse)).body
    for part, entry in zip(parsed.spec.media, body["messages"][0]["content"], strict=False):
        entry["image_url"]["url"] = reader.url(part.source)
    return body


@pytest.mark.parametrize("spell", [str, lambda text: text.replace("/", "\\/")])
@pytest.mark.parametrize(
    "body",
    [
        chat(LONG, "data:,", LONG + "\n"),
        chat(LONG, text=LONG, user=LONG),
        chat(LONG, text=json.dumps({"url": LONG})),
        chat(LONG, text=LONG + '" and more'),
        chat(LONG, text=LONG + "\\"),
        chat(LONG + "é", **{LONG: 1}),
    ],
)
def test_a_body_means_the_same_with_its_data_urls_cut_out(body, spell):
    assert read_whole(spell(json.dumps(body, ensure_ascii=False)).encode()) == body


@pytest.mark.parametrize(
    "spell", [str, lambda url: url.rstrip("="), lambda url: url.replace("+", "%2B"), lambda url: url + "\r\n"]
)
def test_a_long_data_url_gives_its_bytes_however_it_is_spelled(spell):
    content = os.urandom(CHUNK * 2)
    reader = DataUrlReader(json.dumps(chat(spell(data_url(content)))).encode())
    assert reader.content(reader.read(PROTOCOL.parse).spec.media[0].source) == content


def test_only_media_may_pass_the_limit_on_text(settings):
    settings.MAX_TEXT_BYTES = 2000
    assert read_whole(json.dumps(chat(LONG, LONG)).encode()) == chat(LONG, LONG)
    for body in (chat(LONG, text=LONG), chat(LONG, text="x" * 2000), chat(user=[[]] * 1000)):
        with pytest.raises(ApiError) as raised:
            read_whole(json.dumps(body).encode())
        assert raised.value.failure.status == 413


@pytest.mark.parametrize("damage", [lambda raw: raw[:5000], lambda raw: raw.replace(b"ab/c", b"\xff\\x/")])
def test_a_broken_data_url_is_broken_json(damage):
    with pytest.raises(ApiError) as raised:
        read_whole(damage(json.dumps(chat(LONG)).encode()))
    assert raised.value.failure.code == "invalid_json"


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    ("url", "said"),
    [(data_url(PNG), "past the limit"), ("/v1/media/" + "0" * 64, "no stored request"), ("iVBORw0K", "must have")],
    ids=["too much", "unknown", "no URL"],
)
def test_a_refused_body_leaves_no_files(new_request, files, settings, url, said):
    settings.MAX_MEDIA_BYTES = len(PNG) + 1

    async def take(key_id, threads):
        async with AsyncIntake(key_id, threads, lambda _: None) as intake:
            await intake.read_file(io.BytesIO(json.dumps(chat(data_url(PNG), url)).encode()), PROTOCOL)

    with ThreadPoolExecutor(1) as threads, pytest.raises(InvalidRequest, match=said) as raised:
        async_to_sync(take)(new_request().key_id, threads)
    store.sweep()
    assert (raised.value.param, files()) == ("messages[0].content[1]", [])


@pytest.mark.django_db(transaction=True)
def test_a_hang_up_while_media_is_being_stored_stops_it_and_leaves_no_files(new_request, files, monkeypatch):
    keep, begun, hung_up, kept = store.keep, threading.Event(), threading.Event(), []

    def keep_slowly(*arguments):
        begun.set()
        hung_up.wait(60)
        kept.append(keep(*arguments))
        return kept[-1]

    async def take(key_id, threads):
        async with AsyncIntake(key_id, threads, lambda _: None) as intake:
            body = io.BytesIO(json.dumps(chat(*[data_url(PNG)] * 3)).encode())
            reading = asyncio.create_task(intake.read_file(body, PROTOCOL))
            await asyncio.to_thread(begun.wait, 60)
            reading.cancel()
            asyncio.get_running_loop().call_soon(hung_up.set)

    monkeypatch.setattr(store, "keep", keep_slowly)
    with ThreadPoolExecutor(1) as threads:
        async_to_sync(take)(new_request().key_id, threads)
    store.sweep()
    assert (len(kept), files()) == (1, [])
