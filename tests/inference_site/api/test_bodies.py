"""Who may send a body, how slowly and how many at once, and what is checked before its media is touched."""

import json
import select
import time
from contextlib import suppress

import pytest
from django.contrib.auth.models import User
from django.test import Client

from inference_site.accounts.models import ApiKey
from inference_site.api.http import uploads
from inference_site.jobs.models import Request
from inference_site.media import store
from tests.e2e.service import PATIENCE, wait_for
from tests.media import clip, data_url
from tests.web_server import bearer, response_on, web  # noqa: F401
from workers.serve import connection

# ruff: noqa: F811

CHAT = "/v1/chat/completions"
MIB = 2**20


def refusal(sent):
    return (response := response_on(sent)).status, json.load(response)["error"]["code"]


def is_dropped(sent):
    with suppress(ConnectionError):
        while sent.recv(2**16):
            pass
    return True


def trickle(sent):
    """Sends a byte now and then, until the server answers or hangs up."""
    deadline = time.monotonic() + PATIENCE
    with suppress(ConnectionError):
        while not select.select([sent], [], [], 0.02)[0]:
            assert time.monotonic() < deadline
            sent.send(b"a")


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer sk-wrong"}, {"x-api-key": "sk-wrong"}])
def test_a_body_without_a_good_key_is_refused_before_it_is_read(web, headers):
    for route in (CHAT, "/v1/completions", "/v1/files", "/v1/batches", "/tokenize", "/api/keys", "/ready", "/absent"):
        assert refusal(web.post(route, b"{", size=8 * MIB, **headers)) == (401, "invalid_api_key")
    chunked = web.connect()
    chunked.sendall(b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n")
    assert chunked.recv(12) == b"HTTP/1.1 401"


def test_a_key_may_come_in_either_header_whatever_the_other_holds(web):
    secret = ApiKey(name="an app", operator=True).issue()
    for other in ({}, {"Authorization": "Basic YTpi"}, {"Authorization": "Bearer of another service"}):
        client = web.client({"x-api-key": secret, **other})
        assert [client.get(route).status_code for route in ("/v1/models", "/api/keys", "/metrics")] == [200] * 3
        assert client.post(CHAT, json={}).json()["error"]["param"] == "messages"
    response = web.client({"Authorization": f"Bearer {secret}", "x-api-key": "a gateway's"}).get("/v1/models")
    assert (response.status_code, response.headers["request-id"]) == (200, response.headers["x-request-id"])


def test_the_console_takes_a_large_form_only_from_someone_who_is_logged_in(web, settings):
    (browser := Client()).force_login(User.objects.create_superuser("admin"))
    cookie = f"{settings.SESSION_COOKIE_NAME}={browser.cookies[settings.SESSION_COOKIE_NAME].value}"
    for cookies in ("", f"{settings.SESSION_COOKIE_NAME}=made-up-by-a-stranger"):
        assert refusal(web.post("/admin/login/", b"a", size=MIB, Cookie=cookies)) == (413, "request_too_large")
    in_a_browser = response_on(web.post("/admin/login/", b"a", size=MIB, Accept="text/html"))
    assert (in_a_browser.status, in_a_browser.headers["content-type"]) == (413, "text/plain; charset=utf-8")
    assert response_on(web.post("/admin/login/", b"a" * MIB, Cookie=cookie)).status == 403, "it has no CSRF token"


def test_the_forms_of_an_address_with_no_login_are_counted(web):
    size = uploads.SMALL_BYTES
    waiting = [
        web.post("/admin/login/", b"a" * (size - 1), size=size) for _ in range(uploads.ANONYMOUS_BYTES // size + 1)
    ]
    assert refusal(select.select(waiting, [], [], PATIENCE)[0][0]) == (429, "uploads_busy")
    assert response_on(web.post("/admin/login/", b"a" * size, **{"X-Forwarded-For": "192.0.2.1"})).status == 403


def test_a_key_has_room_for_only_so_many_unfinished_bodies_and_leaves_some_to_others(web, settings):
    settings.MAX_TEXT_BYTES = settings.MAX_BODY_BYTES = size = 2 * uploads.SMALL_BYTES
    greedy, other = bearer(), bearer("another app")
    waiting = [web.post(CHAT, b" " * (size - 1), size=size, **greedy) for _ in range(uploads.WAITING_BODIES // 2 + 1)]
    assert refusal(select.select(waiting, [], [], PATIENCE)[0][0]) == (429, "uploads_busy")
    assert refusal(web.post(CHAT, b" " * size, **other)) == (400, "invalid_json")
    assert refusal(web.post(CHAT, b" ", **greedy)) == (400, "invalid_json")
    for sent in waiting:
        sent.close()
    wait_for(lambda: refusal(web.post(CHAT, b" " * size, **greedy)) == (400, "invalid_json"), "the room to be free")


@pytest.mark.parametrize("route", [CHAT, "/v1/files", "/admin/login/"])
def test_a_body_that_stops_or_trickles_is_given_up(web, monkeypatch, route):
    monkeypatch.setattr(uploads, "PAUSE_SECONDS", 0.2)
    stopped, slow = (web.post(route, b"{", size=50_000, **key) for key in [bearer()] * 2)
    trickle(slow)
    assert refusal(stopped) == refusal(slow) == (408, "request_timeout")


def test_headers_that_never_end_and_the_rest_of_a_refused_body_are_given_up(web, monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.2)
    refused = web.post(CHAT, b"{", size=MIB)
    assert refusal(refused) == (401, "invalid_api_key")
    (headers := web.connect()).sendall(b"GET /health HTTP/1.1\r\nLong: ")
    for sent in (refused, headers):
        trickle(sent)
        assert is_dropped(sent)


def test_headers_have_a_largest_size(web):
    (sent := web.connect()).sendall(b"GET /health HTTP/1.1\r\nLong: ".ljust(connection.MAX_HEAD_BYTES + 1, b"a"))
    assert b"headers pass the limit" in response_on(sent).read()


def test_an_idle_connection_is_kept_for_longer_than_a_proxy_keeps_it(web):
    (sent := web.connect()).sendall(b"GET /health HTTP/1.1\r\n\r\n")
    assert response_on(sent).status == 200
    (kept,) = web.server.server_state.connections
    timer = wait_for(lambda: kept.timeout_keep_alive_task)
    caddy_seconds = 120
    assert timer.when() - kept.loop.time() > 2 * caddy_seconds


def with_clip(model="m"):
    part = {"type": "video_url", "video_url": {"url": data_url(clip(2), "video/mp4")}}
    return {"model": model, "background": True, "messages": [{"role": "user", "content": [part]}]}


def test_media_is_not_touched_for_a_request_that_the_model_or_the_key_rules_out(web, new_request, monkeypatch):
    monkeypatch.setattr(store, "keep", lambda *_: pytest.fail("the clip was stored"))
    busy = bearer("busy", concurrent_requests=1)
    new_request(key=ApiKey.objects.get(name="busy"))
    for model, headers, code in [
        ("absent", bearer(), "model_not_found"),
        ("m", bearer(allowed_models=["another"]), "model_not_allowed"),
        ("m", bearer(monthly_tokens=0), "insufficient_quota"),
        ("m", busy, "rate_limit_exceeded"),
    ]:
        assert (response := web.client(headers).post(CHAT, json=with_clip(model))).json()["error"]["code"] == code
    assert "retry-after-ms" in response.headers


def test_a_repeat_with_media_gets_the_first_request_though_that_fills_the_keys_limit(web, model, files):
    client = web.client(bearer(concurrent_requests=1, requests_per_minute=1) | {"Idempotency-Key": "once"})
    first, repeat = (client.post(CHAT, json=with_clip()) for _ in range(2))
    assert first.json()["id"] == repeat.json()["id"] == Request.objects.get().id
