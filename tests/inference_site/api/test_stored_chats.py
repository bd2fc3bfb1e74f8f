"""The `openai` SDK's stored chats, through the real views."""

from datetime import timedelta

import httpx2 as httpx
import openai
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.jobs.labels import Label
from inference_site.jobs.models import Request
from inference_site.protocols.openai import chat
from inference_site.registry.models import ServedModel
from tests.inference_site.conftest import answered, claim

HI = [{"role": "user", "content": "Hi"}]
START = timezone.now() - timedelta(hours=1)


@pytest.fixture
def sdk_of(client):
    def send(sent):
        headers = {"Authorization": sent.headers["Authorization"]}
        got = client.generic(sent.method, sent.url.raw_path.decode(), sent.content, "application/json", headers=headers)
        return httpx.Response(got.status_code, content=got.content, headers={"Content-Type": "application/json"})

    http = httpx.Client(transport=httpx.MockTransport(send))
    return lambda key: (
        openai.OpenAI(api_key=key.issue(), base_url="http://testserver/v1", http_client=http).chat.completions
    )


@pytest.fixture
def chats(sdk_of, app_key):
    return sdk_of(app_key)


@pytest.fixture
def store(model, replica, app_key):
    def add(second=0, *, key=app_key, ends=True, **body):
        parsed = chat.parse({"messages": HI, **body})
        row = Request(id=chat.PROTOCOL.new_id(), kind="chat", key=key, model=model, model_name="m", spec=parsed.spec)
        row.store, row.created_at = parsed.store, START + timedelta(seconds=second)
        row.insert([], lambda: None)
        if ends:
            answered(claim(row.id, replica), "Hello")
        return row.id

    return add


def ids(page):
    return [one.id for one in page]


def test_a_chat_is_retrieved_relabelled_and_deleted(chats, store):
    made = store(metadata={"app": "a", "nested": {}})
    found = chats.retrieve(made)
    assert (found.choices[0].message.content, found.metadata) == ("Hello", {"app": "a"})
    assert chats.update(made, metadata={"app": "b\0"}).metadata == chats.retrieve(made).metadata == {"app": "b\0"}
    assert (ids(chats.list(metadata={"app": "a"})), ids(chats.list(metadata={"app": "b\0"}))) == ([], [made])
    with pytest.raises(openai.BadRequestError, match="metadata"):
        chats.update(made, metadata={"app": "x" * 513})
    assert chats.delete(made).to_dict() == {"id": made, "object": "chat.completion.deleted", "deleted": True}
    assert (Request.objects.count(), Label.objects.count()) == (0, 0)


def test_a_key_finds_only_its_own_stored_and_completed_chats(chats, store, new_request):
    (other := ApiKey(name="another")).issue()
    label = {"metadata": {"app": "a"}}
    hidden = [store(key=other, **label), store(store=False, **label), new_request().id]
    for call in (chats.retrieve, chats.delete, chats.messages.list, lambda one: chats.update(one, **label)):
        for one in hidden:
            with pytest.raises(openai.NotFoundError):
                call(one)
    with pytest.raises(openai.NotFoundError, match="queued"):
        chats.retrieve(store(ends=False, **label))
    assert ids(chats.list()) == ids(chats.list(**label)) == []
    with pytest.raises(openai.BadRequestError, match="after"):
        chats.list(after=hidden[0])


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_give_each_match_once_in_order(chats, store, order, monkeypatch):
    monkeypatch.setattr("inference_site.api.stored_chats.MAX_SEARCHED", 4)
    made = {store(i // 2, metadata={"two": str(i % 2), "three": str(i % 3)}): i for i in range(18)}
    Request.objects.filter(pk__in=list(made)[:4]).update(model=ServedModel.objects.create(name="n", source="o/n"))
    listed = sorted(made, key=lambda one: (made[one] // 2, one), reverse=order == "desc")
    for filters, fits in [
        ({}, lambda i: True),
        ({"model": "n"}, lambda i: i < 4),
        ({"model": "unknown"}, lambda i: False),
        ({"metadata": {"two": "1"}}, lambda i: i % 2 == 1),
        ({"metadata": {"two": "0", "three": "0"}, "model": "m"}, lambda i: i in (6, 12)),
    ]:
        assert ids(chats.list(order=order, limit=2, **filters)) == [one for one in listed if fits(made[one])]


def test_a_search_that_stops_short_says_so_and_no_list_sorts_or_scans(chats, store, monkeypatch):
    monkeypatch.setattr("inference_site.api.stored_chats.MAX_SEARCHED", 2)
    first, *_ = [store(i, metadata={"ab"[i % 2]: "x"}) for i in range(8)]
    with CaptureQueriesContext(connection) as queries:
        with pytest.raises(openai.BadRequestError, match="None of the next 2 chats"):
            chats.list(metadata={"a": "x", "b": "x"})
        for filters in ({}, {"model": "m"}, {"metadata": {"a": "x"}, "model": "m"}):
            assert chats.list(after=first, **filters).data
    plans = [
        step[-1]
        for query in queries
        if '"jobs_' in query["sql"]
        for step in connection.cursor().execute(f"EXPLAIN QUERY PLAN {query['sql']}").fetchall()
    ]
    assert [
        step for step in plans if "TEMP B-TREE" in step or (step.startswith("SCAN") and "subquery" not in step)
    ] == []
    for index in (
        "chat_by_key (key_id=? AND created_at>?)",
        "chat_by_model (key_id=? AND model_id=? AND created_at>?)",
    ):
        assert any(index in step for step in plans)


def test_a_chats_messages_are_listed_in_pages(chats, store):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    made = store(messages=[{"role": "system", "content": "Be brief"}, {"role": "user", "content": parts}, *HI])
    listed = list(chats.messages.list(made, limit=2))
    assert [(one.role, one.content) for one in listed] == [("system", "Be brief"), ("user", "One\nTwo"), ("user", "Hi")]
    assert [part.text for part in listed[1].content_parts] == ["One", "Two"]
    assert ids(chats.messages.list(made, limit=1, order="desc")) == ids(listed)[::-1]


def test_a_chat_that_an_upgrade_left_without_a_spec_has_only_its_answer(chats, store):
    made = store()
    Request.objects.update(spec=None)
    assert (ids(chats.list()), ids(chats.messages.list(made))) == ([made], [])
    with pytest.raises(openai.ConflictError, match="damaged"):
        chats._client.with_options(max_retries=0).chat.completions.update(made, metadata={"app": "a"})
