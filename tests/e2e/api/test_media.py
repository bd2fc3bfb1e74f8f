"""Pictures and clips through the whole service, on a MiniCPM-V 4 checkpoint started with a vLLM user's flags."""

import base64
import hashlib
import os
import shlex
import sqlite3
from contextlib import closing

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

import engine
from engine.validation import read_url
from tests.batch_files import choices, ended, jsonl, results, submit
from tests.e2e.browser import MARKUP, chat, follow, logged_in, watched_page
from tests.e2e.service import CREDENTIALS, Service, anthropic_client, events, frozen, wait_for
from tests.media import Reply, clip, data_url, encoded, picture, serving
from tests.vision import FIXTURES

CHECKPOINT = FIXTURES / "minicpm-v-4"
FLAGS = """
    --trust-remote-code --served-model-name MiniCPM-V-4 --gpu-memory-utilization 0.75 --max-model-len 4096
    --max-num-batched-tokens 4096 --limit-mm-per-prompt '{"video": 1, "image": 1}'
"""
ASK = {"model": "MiniCPM-V-4", "temperature": 0, "max_tokens": 12}
ROUTE = "/v1/chat/completions"
PART = "messages[0].content[0]"


@pytest.fixture(scope="module")
def vision_service(tmp_path_factory):
    env = CREDENTIALS | {"INFERENCE_MEDIA_NETWORKS": "127.0.0.1"}
    with Service(tmp_path_factory.mktemp("media") / "data", "--model", CHECKPOINT, *shlex.split(FLAGS), **env) as it:
        yield it


@pytest.fixture
def service(vision_service):
    start = len(vision_service.log)
    yield vision_service.wait_until_ready()
    assert "Traceback" not in vision_service.log[start:]


@pytest.fixture(scope="module")
def offline(vision_service):
    return engine.LLM(str(CHECKPOINT), max_model_len=4096)


def png(seed):
    return encoded(picture(120, 90, seed))


def image(source):
    return {"type": "image_url", "image_url": {"url": source if isinstance(source, str) else data_url(source)}}


def video(content):
    return {"type": "video_url", "video_url": {"url": data_url(content, "video/mp4")}}


def chat_body(*parts, text="What is this?"):
    return ASK | {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]}


def reference(content):
    return f"/v1/media/{hashlib.sha256(content).hexdigest()}"


def copies(service, content):
    return list((service.data_dir / "storage").glob(f"media/*/{hashlib.sha256(content).hexdigest()}*"))


def answer(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def refusal(response):
    return response.status_code, response.json()["error"]["param"]


@pytest.mark.parametrize("part", [lambda: image(png(0)), lambda: video(clip(12))], ids=["picture", "clip"])
def test_the_answer_is_the_offline_one_streamed_or_not(service, offline, part):
    body = chat_body(part())
    (expected,) = offline.chat(body["messages"], engine.SamplingParams(temperature=0, max_tokens=12, logprobs=0))
    (output,) = expected.outputs
    whole = service.sdk.chat.completions.create(**body, logprobs=True)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (
        output.text,
        len(expected.prompt_token_ids),
    )
    logprobs = [position[token].logprob for token, position in zip(output.token_ids, output.logprobs, strict=True)]
    assert [token.logprob for token in whole.choices[0].logprobs.content] == pytest.approx(logprobs, abs=1e-5)
    chunks = service.sdk.chat.completions.create(**body, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == output.text


def test_rows_of_a_batch_have_pictures_and_clips_inline_or_as_uploaded_files(service):
    def uploaded(content):
        file = service.sdk.files.create(file=("any name", content), purpose="vision")
        return {"type": "file", "file": {"file_id": file.id}}

    photo, film = png(40), clip(5)
    bodies = [chat_body(part) for part in (uploaded(photo), image(photo), uploaded(film), image(b"no picture"))]
    batch = ended(service.sdk, submit(service.sdk, jsonl(bodies, ROUTE), ROUTE))
    singles = [answer(service.http.post(ROUTE, json=body)) for body in (bodies[1], bodies[0], chat_body(video(film)))]
    assert [choices(result) for result in results(service.sdk, batch.output_file_id)] == singles
    assert [r["response"]["body"]["error"]["param"] for r in results(service.sdk, batch.error_file_id)] == [PART]


def test_other_spellings_and_lists_of_frames_are_stored_and_can_be_sent_again(service, offline):
    frames = ",".join(base64.b64encode(encoded(picture(64, 48, seed), "JPEG")).decode() for seed in range(3))
    parts = [{"type": "input_image", "image_url": data_url(png(70))}, {"video_url": f"data:video/jpeg;base64,{frames}"}]
    options = {"media_io_kwargs": {"video": {"num_frames": 2}}}
    body = ASK | options | {"messages": [{"role": "user", "content": [*parts, "What is this?"]}]}
    (expected,) = offline.chat(body["messages"], engine.SamplingParams(temperature=0, max_tokens=12), **options)
    first = service.http.post(ROUTE, json=body)
    assert answer(first)[0]["message"]["content"] == expected.outputs[0].text
    assert first.json()["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    film = read_url(parts[1]["video_url"])
    assert len(copies(service, png(70))) == len(copies(service, film)) == 1
    again = chat_body(image(reference(png(70))), {"video_url": reference(film)}) | options
    batch = ended(service.sdk, submit(service.sdk, jsonl([body, again], ROUTE), ROUTE))
    assert [choices(result) for result in results(service.sdk, batch.output_file_id)] == [answer(first)] * 2


def test_anthropics_pictures_are_a_chats_and_are_counted_and_kept_for_a_thread(service):
    def asked(source):
        content = [{"type": "image", "source": source}, {"type": "text", "text": "What is this?"}]
        return {"model": ASK["model"], "messages": [{"role": "user", "content": content}]}

    def create(body):
        return client.beta.messages.create(**body, max_tokens=12, extra_body={"temperature": 0})

    photo = png(80)
    expected = service.http.post(ROUTE, json=chat_body(image(photo))).json()
    with anthropic_client(service) as client, serving({"/photo": photo}) as site:
        for source in (
            {"type": "base64", "media_type": "image/png", "data": base64.b64encode(photo).decode()},
            {"type": "file", "file_id": client.beta.files.upload(file=("photo", photo)).id},
            {"type": "url", "url": site.url("/photo")},
        ):
            message = create(asked(source))
            assert message.content[0].text == expected["choices"][0]["message"]["content"]
            assert client.messages.count_tokens(**asked(source)).input_tokens == expected["usage"]["prompt_tokens"]
        more = [{"role": "user", "content": "Why?"}]
        whole = asked(source) | {"messages": [*asked(source)["messages"], message.to_param(), *more]}
        thread = {"type": "continue", "previous_message_id": message.id}
        assert create(whole | {"messages": more, "thread": thread}).content == create(whole).content


def test_tokenize_gives_the_ids_that_a_chat_with_a_picture_runs(service):
    body = chat_body(image(png(91)))
    expected = service.http.post(ROUTE, json=body | {"return_token_ids": True}).json()["prompt_token_ids"]
    got = service.http.post("/tokenize", json=body | {"return_token_strs": True}).json()
    assert (got["tokens"], got["count"], got["max_model_len"]) == (expected, len(expected), 4096)
    assert len(got["token_strs"]) == len(expected)
    refused = service.http.post("/tokenize", json=chat_body(image(b"no picture")))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, PART)


def test_a_responses_pictures_are_a_chats_and_are_fetched_once_for_all_its_turns(service):
    def respond(content, **fields):
        body = {"model": ASK["model"], "temperature": 0, "max_output_tokens": 12, **fields}
        return service.sdk.responses.create(**body, input=[{"role": "user", "content": content}])

    photo, question = png(90), {"type": "input_text", "text": "What is this?"}
    (expected,) = answer(service.http.post(ROUTE, json=chat_body(image(photo))))
    file = service.sdk.files.create(file=("any name", photo), purpose="vision")
    with serving({"/a.png": photo}) as site:
        sources = [{"image_url": data_url(photo)}, {"file_id": file.id}, {"image_url": site.url("/a.png")}]
        firsts = [respond([{"type": "input_image", **source}, question]) for source in sources]
    assert {first.output_text for first in firsts} == {expected["message"]["content"]}
    assert service.stored(firsts[0].id)["request"]["input"][0]["content"][0]["image_url"] == reference(photo)
    seconds = [respond("And now?", previous_response_id=first.id) for first in firsts]
    assert len({(second.output_text, second.usage.input_tokens) for second in seconds}) == 1
    for first in firsts:
        service.sdk.responses.delete(first.id)
    assert respond("And then?", previous_response_id=seconds[2].id).usage.input_tokens > seconds[2].usage.total_tokens


def test_the_model_says_what_it_takes_and_the_web_process_has_no_torch_and_no_decoder(service):
    model = service.sdk.models.retrieve("MiniCPM-V-4")
    assert (model.input_modalities, model.media_limits) == (["text", "image", "video"], {"image": 1, "video": 1})
    assert answer(service.http.post(ROUTE, json=chat_body(image(png(0)), video(clip(3)))))
    loaded = " ".join(area.path for area in service.find("web").memory_maps())
    assert [name for name in ("libtorch", "libavcodec", "/PIL/", "heif") if name in loaded] == []


def test_options_reach_the_model(service):
    body = chat_body(image(encoded(picture(900, 700), "JPEG")))
    responses = [service.http.post(ROUTE, json=body | {"mm_processor_kwargs": {"max_slice_nums": n}}) for n in (1, 2)]
    one, two = (response.json()["usage"]["prompt_tokens"] for response in responses)
    assert one < two


def test_bad_media_is_refused_by_name_and_leaves_no_file_and_the_engine_up(service):
    pid, good = service.find("engine").pid, png(1)
    alone = service.http.post(ROUTE, json=chat_body(text="x" * 10) | {"max_tokens": 1}).json()["usage"]["prompt_tokens"]
    with serving({"/page": b"<html>", "/huge": Reply(headers={"Content-Length": 2**31})}) as site:
        for body, param in [
            (chat_body(image(b"no picture")), PART),
            (chat_body(image(good[: len(good) // 2])), PART),
            (chat_body(video(good)), PART),
            (chat_body(video(clip(3)[:200])), PART),
            (chat_body(image("data:image/png;base64,a")), PART),
            (chat_body(image("file:///picture.png")), PART),
            *((chat_body(image(site.url(path))), PART) for path in ("/absent", "/page", "/huge")),
            (chat_body(image(good), image(site.url("/second"))), "messages[0].content[1]"),
            (chat_body(image(good)) | {"mm_processor_kwargs": {"colour": 1}}, "mm_processor_kwargs"),
            (chat_body(image(good)) | {"mm_processor_kwargs": {"max_slice_nums": 0}}, "mm_processor_kwargs"),
            (chat_body(image(good), text="x" * (4094 + 10 - alone)), "messages"),
        ]:
            status, named = refusal(service.http.post(ROUTE, json=body | {"stream": True}))
            assert (status, named.startswith(param)) == (400, True), (param, named)
    assert "/second" not in site.hits
    wait_for(lambda: not copies(service, good), "the refused picture to go")
    assert service.find("engine").pid == pid


def test_a_large_picture_is_stored_once_and_nothing_of_it_is_in_the_row(service):
    noise = encoded(Image.frombytes("RGB", (1700, 1500), os.urandom(1700 * 1500 * 3)), "BMP")
    body = chat_body(image(noise)) | {"mm_processor_kwargs": {"max_slice_nums": 1}}
    first, second = (service.http.post(ROUTE, json=body).json() for _ in range(2))
    assert first["choices"] == second["choices"]
    assert service.stored(first["id"])["request"] == body | chat_body(image(reference(noise)))
    (file,) = copies(service, noise)
    assert file.read_bytes() == noise
    assert not any(path.stat().st_mode & 0o077 for path in (file, *file.parents[:2]))
    with closing(sqlite3.connect(service.data_dir / "db.sqlite3")) as database:
        (row,) = map(str, database.execute("SELECT * FROM jobs_request WHERE id = ?", [first["id"]]))
    assert len(row) < 5000 and base64.b64encode(noise)[-40:].decode() not in row


def test_media_is_only_its_owners_to_read_and_to_send_again_and_goes_with_its_last_request(service):
    content, stranger = png(2), service.new_client()
    again = chat_body(image(reference(content)))

    def probe():
        responses = stranger.get(reference(content)), stranger.post(ROUTE, json=again)
        return [(response.status_code, response.json()) for response in responses]

    unknown = probe()
    first = service.http.post(ROUTE, json=chat_body(image(data_url(content, "text/html"))))
    assert probe() == unknown and [status for status, _ in unknown] == [404, 400]
    assert service.client().get(reference(content)).status_code == 401
    ours = service.http.get(reference(content))
    assert (ours.content, ours.headers["content-type"]) == (content, "image/png")
    assert ours.headers["x-content-type-options"] == "nosniff" and "sandbox" in ours.headers["content-security-policy"]

    second, theirs = service.http.post(ROUTE, json=again), stranger.post(ROUTE, json=chat_body(image(content)))
    assert answer(first) == answer(second) == answer(theirs)
    for response in (first, second):
        assert service.http.get(reference(content)).status_code == 200
        service.http.delete(f"/v1/requests/{response.json()['id']}")
    assert service.http.get(reference(content)).status_code == 404
    assert stranger.get(reference(content)).content == content
    stranger.delete(f"/v1/requests/{theirs.json()['id']}")
    wait_for(lambda: not copies(service, content), "the file to go")


def test_media_that_is_not_to_be_stored_is_gone_with_the_answer(service):
    with serving({"/a.png": png(3)}) as site:
        body = chat_body(image(site.url("/a.png")), video(clip(2, seed=3))) | {"store": False}
        assert answer(service.http.post(ROUTE, json=body))
    assert copies(service, png(3)) == copies(service, clip(2, seed=3)) == []


def test_an_idempotency_key_tells_pictures_apart(service):
    first, repeat, other = (
        service.http.post(ROUTE, json=chat_body(image(png(seed))), headers={"Idempotency-Key": "pictures"})
        for seed in (4, 4, 5)
    )
    assert (repeat.json(), other.status_code) == (first.json(), 422)
    wait_for(lambda: not copies(service, png(5)), "the refused picture to go")


def test_a_hang_up_during_a_fetch_cancels_the_request(service):
    with serving({"/slow": Reply(png(6), body_pause=1)}) as site:
        with pytest.raises(httpx.ReadTimeout):
            service.http.post(ROUTE, json=chat_body(image(site.url("/slow"))), timeout=1)
        newest = service.http.get("/v1/requests?limit=1").json()["first_id"]
        assert service.wait_until_finished(newest)["status"] == "cancelled"


def test_the_admin_shows_stored_media_to_admins_only_and_text_as_text(service):
    with serving({"/a.png": png(7)}) as site:
        body = chat_body(image(site.url("/a.png")), video(clip(3, format="webm")), text=MARKUP)
        request_id = service.http.post(ROUTE, json=body).json()["id"]
    with logged_in(service) as context, watched_page(context, service) as page:
        page.goto(f"/admin/jobs/request/{request_id}/change/")
        expect(page.get_by_text(MARKUP, exact=True)).to_be_visible()
        expect(page.locator("#content img")).to_have_js_property("naturalWidth", 120)
        expect(page.locator("#content video")).to_have_js_property("videoWidth", 64)
        assert service.http.get(page.locator("#content img").get_attribute("src")).status_code == 302
        expect(page.locator("#rendered mark")).to_have_text(["(<image>./</image>)", "(<video>./</video>)"])
        page.goto(f"/admin/jobs/request/{request_id}/delete/")
        with page.expect_navigation():
            page.get_by_role("button", name="Yes").click()
    assert copies(service, png(7)) == []


def test_the_playground_sends_attached_media_and_opens_a_stored_request_with_its_own(service):
    attached = [("a.png", "image/png", png(21)), (f"{MARKUP}.webm", "video/webm", clip(3, format="webm"))]
    with logged_in(service) as context, watched_page(context, service) as page:
        page.goto("/admin/playground/")
        page.locator("#files").set_input_files([{"name": n, "mimeType": m, "buffer": b} for n, m, b in attached])
        expect(page.locator("#attached button")).to_have_text([name for name, _, _ in attached])
        page.get_by_label("Max tokens").fill("6")
        first = chat(page, "What is this?").locator("> .c-text").text_content()
        follow(page, "Inspect")
        expect(page.locator("#conversation img")).to_have_js_property("naturalWidth", 120)
        follow(page, "Open in the playground")
        expect(page.locator("#turns video")).to_have_js_property("videoWidth", 64)
        assert chat(page, "").locator("> .c-text").text_content() == first


def test_a_url_is_fetched_once_and_the_stream_is_the_same_though_the_engine_is_killed(service):
    long = {"max_tokens": 1500, "ignore_eos": True, "temperature": 1, "logprobs": True}
    victim = service.find("engine")
    with serving({"/a.png": png(8)}) as site:
        body = chat_body(image(site.url("/a.png"))) | long
        with service.http.stream("POST", ROUTE, json=body | {"stream": True}) as response:
            chunks = events(response)
            first = next(chunks)
            with frozen(victim):
                site.routes["/a.png"] = png(9)
                victim.kill()
            *rest, done = chunks
    stored = service.stored(first["id"])
    assert (done, site.hits, stored["attempts"] > 1, stored["request"]["messages"]) == (
        "[DONE]",
        {"/a.png": 1},
        True,
        body["messages"],
    )
    calm = answer(service.http.post(ROUTE, json=chat_body(image(png(8))) | long | {"seed": stored["seeds"][0]}))
    assert stored["response"]["choices"] == calm
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in [first, *rest]) == calm[0]["message"]["content"]
