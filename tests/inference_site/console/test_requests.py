"""Finding requests among many, and what their pages say."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from engine.types import CallPiece
from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch
from inference_site.console.search import RequestFilter
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceOutput
from inference_site.registry.models import Replica, ServedModel
from tests.batch_files import jsonl
from tests.inference_site.conftest import answered, claim, process_batches
from tests.inference_site.console.conftest import REQUESTS, exported

ROW = {"model": "m", "prompt": "a"}


@pytest.fixture
def found(admin_client):
    """Gives the ids on all the pages of a list."""

    def find(**query):
        ids, after = [], ""
        while after is not None:
            context = admin_client.get(REQUESTS, {**query, "after": after}).context
            ids, after = ids + [row.pk for row, _ in context["rows"]], context["next"]
        return ids

    return find


def test_each_filter_finds_its_requests_and_no_others(found, new_request, new_batch):
    (key := ApiKey(name="another")).issue()
    model, now = ServedModel.objects.create(name="another", source="a/b"), timezone.now()
    batch = new_batch(jsonl([ROW]))
    old = new_request(created_at=now - timedelta(hours=2))
    cases = [
        ({"key": key.pk}, new_request(key=key)),
        ({"model": model.pk}, new_request(model=model)),
        ({"status": "failed"}, new_request(status="failed")),
        ({"finish_reason": "length", "status": "completed"}, new_request(status="completed", finish_reason="length")),
        ({"batch": batch.pk}, batch.requests.get()),
        ({"until": f"{now - timedelta(hours=1):%Y-%m-%dT%H:%M}"}, old),
        ({"q": old.pk}, old),
    ]
    assert [found(**query) for query, _ in cases] == [[row.pk] for _, row in cases]
    everything = set(found())
    assert everything - set(found(age="1h")) == {old.pk}
    assert everything - set(found(batch="none")) == {batch.requests.get().pk}


@pytest.mark.parametrize("text", ["100%", 'say "hi"\\', "日本", "a_b", "LOUD", "text", "42"])
def test_a_search_matches_what_was_said_and_not_how_it_is_stored(found, new_request, text):
    asked = new_request(body={"prompt": f"well, {text.lower()}!"})
    said = new_request(output=[ChoiceOutput([1], f"{text}.")])
    new_request(body={"prompt": "100 axb"}, output=[ChoiceOutput([42], "no")])
    assert found(q=text) == [said.pk, asked.pk]


@pytest.mark.parametrize(
    ("said", "typed"),
    [
        ("ships within\n  two days", "within two days"),
        ("It is **not** [refundable](https://a.example/b), sorry", "is not refundable, sorry"),
        ("Bring:\n\n1. a _tent_\n- `rope`", "bring: a tent rope"),
        ("the refund is due", '"The refund is due."'),
        ("the refund is due", "“refund is”"),
        ("We don't ship", "don\N{RIGHT SINGLE QUOTATION MARK}t ship"),
        ("We don\N{RIGHT SINGLE QUOTATION MARK}t ship", "don't ship"),
        ("ÉTÉ À МакДональд", "été à макдональд"),
        ("σοφός", "ΣΟΦΌΣ"),
        ("GROSSE STRASSE", "große Straße"),
        ("un cafe\N{COMBINING ACUTE ACCENT} noir", "CAFÉ noir"),
        ("これは**重要**です", "は重要です"),
        ("a rule: ---", "---"),
    ],
)
def test_a_search_finds_a_phrase_as_it_is_quoted(found, new_request, said, typed):
    row = new_request(output=[ChoiceOutput([1], said)])
    new_request(output=[ChoiceOutput([1], "x".join(said))])
    assert found(q=typed) == [row.pk]


def test_any_stretch_of_any_text_is_found_in_any_case(new_request):
    random = Random(1)
    for _ in range(40):
        said = "".join(random.choices("abßÉжЖ日1 \n*'\"\\%_[](.?-", k=12))
        row, start = new_request(output=[ChoiceOutput([1], said)]), random.randrange(8)
        typed = said[start : start + random.randint(1, 8)].replace("ж", "Ж").replace("É", "é").strip()
        assert (form := RequestFilter({"q": typed}, may_read=True)).is_valid()
        assert row in form.find(None, 50)[0], (said, typed)


def test_a_page_of_a_search_is_full_though_many_requests_have_only_its_words(admin_client, new_request):
    wanted = new_request(body={"prompt": "red door"})
    for _ in range(60):
        new_request(body={"prompt": "door red"})
    assert [row.pk for row, _ in admin_client.get(REQUESTS, {"q": "red door"}).context["rows"]] == [wanted.pk]


def test_a_range_of_times_includes_all_of_its_last_minute_or_day(found, new_request):
    times = [datetime(2026, 5, 4, 4, 32, tzinfo=UTC) + timedelta(seconds=s) for s in (-0.1, 0, 59.9, 60)]
    ids = [new_request(created_at=at).pk for at in times][::-1]
    assert found(since="2026-05-04T04:32", until="2026-05-04T04:32") == ids[1:3]
    assert (
        found(until="2026-05-04T04:32:59") == ids[1:] and found(until="2026-05-04") == found(until="9999-12-31") == ids
    )


def test_a_delete_leads_back_to_the_list(admin_client, new_request):
    path = f"{REQUESTS}{new_request(status='completed').pk}/delete/"
    assert [admin_client.post(path, {"post": "yes"}).url for _ in range(2)] == [REQUESTS, REQUESTS]


@pytest.mark.django_db(transaction=True)
def test_pages_and_exports_miss_and_repeat_nothing_among_requests_of_one_moment(
    found, new_request, admin_client, monkeypatch
):
    for name, value in {"admin.requests.ROWS": 3, "search.SEARCHED": 5, "export.ROWS": 2}.items():
        monkeypatch.setattr(f"inference_site.console.{name}", value)
    now = timezone.now()
    rows = [new_request(created_at=now - timedelta(seconds=i // 8), body={"prompt": f"n{i % 3}"}) for i in range(24)]
    rows.sort(key=lambda row: (row.created_at, row.pk), reverse=True)
    wanted = [row.pk for row in rows if row.body["prompt"] == "n1"]
    assert found() == [row.pk for row in rows]
    assert found(q="n1") == [line["id"] for line in exported(admin_client, q="n1")] == wanted


@pytest.mark.parametrize(
    "query", [{"q": "\0"}, {"q": "a" * 201}, {"model": "9" * 30}, {"batch": "\0"}, {"after": "x_y"}, {"since": "0"}]
)
def test_a_bad_filter_is_explained(admin_client, new_request, query):
    new_request()
    page = admin_client.get(REQUESTS, query)
    assert page.context["rows"] == [] and 'role="alert"' in page.text


def test_no_page_asks_more_queries_for_more_rows(admin_client, new_request, new_batch, replica):
    paths = ["", "usage/", "jobs/request/", "jobs/request/?q=a&status=completed", "batches/batch/"]
    paths += ["accounts/apikey/", "registry/servedmodel/"]

    def grow(count):
        for _ in range(count):
            (key := ApiKey(name="another")).issue()
            Replica.begin(ServedModel.objects.create(name=key.prefix, source="a/b"), "a node")
            answered(claim(new_request(key=key).pk, replica))
            new_batch(jsonl([ROW]))
        admin_client.get("/admin/")  # which settles their charges
        counts = []
        for path in paths:
            with CaptureQueriesContext(connection) as queries:
                assert admin_client.get(f"/admin/{path}").status_code == 200
            counts.append(len(queries))
        return counts

    assert grow(1) == grow(6)


def test_a_filtered_list_walks_the_index_of_times_and_sorts_nothing_else(model, app_key):
    form = RequestFilter({"status": "failed", "model": model.pk, "key": app_key.pk, "batch": "b"}, may_read=True)
    assert form.is_valid()
    plan = form.filtered(None).values("pk")[:50].explain()
    assert "request_by_time" in plan and "B-TREE FOR ORDER BY" not in plan


def test_a_search_finds_the_end_of_its_step_without_sorting_the_table(db):
    form = RequestFilter({"q": "a"}, may_read=True)
    assert form.is_valid()
    with CaptureQueriesContext(connection) as queries:
        form.find(None, 50)
    plan = str(connection.cursor().execute(f"EXPLAIN QUERY PLAN {queries[0]['sql']}").fetchall())
    assert "request_by_time" in plan and "B-TREE" not in plan


def test_the_upgrade_names_the_calls_and_counts_the_cancelled_rows_of_what_is_stored(new_request, new_batch):
    called, plain = ChoiceOutput([1], calls=[CallPiece(0, "f", "{}")]), ChoiceOutput([1], '"calls":[{')
    rows = [new_request(finish_reason="stop", output=output) for output in ([called], [plain], [plain, called])]
    new_batch(jsonl([ROW, ROW, {"model": "m"}])).cancel()
    process_batches()
    Batch.objects.update(failed=3, cancelled=0)
    loader = MigrationLoader(connection)
    for name in (("jobs", "0010_tool_calls_finish"), ("batches", "0003_retries_and_cancelled_rows")):
        loader.get_migration(*name).operations[-1].code(loader.project_state(name).apps, None)
    assert [Request.objects.get(pk=row.pk).finish_reason for row in rows] == ["tool_calls", "stop", "stop"]
    assert Batch.objects.values_list("failed", "cancelled").get() == (1, 2)


def test_a_huge_request_is_cut_on_its_page_which_says_so(admin_client, new_request):
    request = new_request(kind="chat", body={"messages": [{"role": "user", "content": "a" * 1000}] * 5000})
    page = admin_client.get(f"{REQUESTS}{request.pk}/change/").text
    assert "too long to show whole" in page and len(page) < 10**6


def test_a_replay_keeps_the_seed_and_shows_where_the_answers_part(admin_client, new_request, replica, redis):
    first = claim(new_request(body=ROW | {"stream": True}).pk, replica)
    answered(first, "one two", seed=7)
    beside = admin_client.post(f"{REQUESTS}{first.pk}/replay/", {"model": "m"}).url
    again = Request.objects.queued().get()
    assert (again.body, again.key.owner.username) == (ROW | {"seed": 7}, "admin")
    answered(claim(again.pk, replica), "one three")
    page = admin_client.get(beside).text
    assert "after 5 characters" in page and 'one t<mark class="c-differs">hree</mark>' in page
    assert "served here" in admin_client.post(f"{REQUESTS}{first.pk}/replay/", {"model": "x"}, follow=True).text


def test_a_batch_whose_id_looks_like_one_of_the_admins_escapes_has_a_page(admin_client, app_key):
    Batch.objects.create(id="batch_24ab", key=app_key, expires_at=timezone.now())
    for spelling in ("batch_24ab", "batch_5F24ab"):
        assert admin_client.get(f"/admin/batches/batch/{spelling}/change/").status_code == 200
