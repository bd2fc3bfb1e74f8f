"""Trials: which requests are replayed, what the report says of them, who reads it, and who pays."""

import json
from struct import pack

import pytest
from django.contrib.auth.models import User

from engine.types import CallPiece
from inference_site.accounts.console_keys import own_key
from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch
from inference_site.common.errors import INTERNAL
from inference_site.console.templatetags.console import share
from inference_site.jobs.models import Request, Status
from inference_site.jobs.pooling import Pooled
from inference_site.jobs.values import ChoiceOutput
from inference_site.media.models import Link
from inference_site.protocols.pooling import embeddings
from inference_site.protocols.reading.intake import Intake
from inference_site.protocols.table import PROTOCOLS
from inference_site.registry.aliases import Alias
from inference_site.registry.models import Replica, ServedModel
from inference_site.usage.models import Charge
from tests.inference_site.conftest import INFO, answered, claim, process_batches
from tests.inference_site.console.conftest import opened, streamed
from tests.inference_site.console.test_replays import WITH_PICTURE

TRIALS = "/admin/console/trialbatch/"
JSON = {"response_format": {"type": "json_object"}}


def said(text="", finish_reason="stop", arguments=None):
    calls = [CallPiece(index=0, name="f", arguments=arguments)] if arguments else []
    return ChoiceOutput([1] * len(text), text, finish_reason=finish_reason, calls=calls)


PAIRS = [  # each has settings, the original's answer, and the candidate's
    ({}, said("same"), said("same")),
    ({}, said("<i>private one two"), said("<i>private one three")),
    (JSON, said('{"a": 1}'), said('{"a": 1}')),
    (JSON, said('{"a": 1}'), said('{"a', "length")),
    ({}, said(arguments='{"a": 1, "b": 2}'), said(arguments='{"b":2,"a":1}')),
    ({}, said(arguments='{"a": 1}'), said("no")),
    ({}, said("fails"), None),
]


@pytest.fixture
def candidate(db, files):
    replica = Replica.begin(ServedModel.objects.create(name="new", source="owner/new", output_price=2e6), "a node")
    replica.become_ready(INFO)
    return replica


@pytest.fixture
def ended(new_request, replica):
    def create(choice=None, settings=None, **fields):
        row = new_request(body={"prompt": "<i>private"} | (settings or {}), **fields)
        answered(claim(row.pk, replica), seed=41, temperature=0.5)
        Request.objects.filter(pk=row.pk).update(
            output=[choice := choice or said("a")], completion_tokens=len(choice.text)
        )
        return row

    return create


def start(client, **fields):
    response = client.post(f"{TRIALS}start/", {"candidate": "new", "count": 100} | fields)
    process_batches()
    return response


def copied():
    return list(Batch.objects.latest("created_at").requests.order_by("line").values_list("custom_id", flat=True))


@pytest.mark.django_db(transaction=True)
def test_the_report_counts_each_kind_of_pair_and_only_readers_see_content(ended, candidate, member, app_key):
    ServedModel.objects.filter(name="m").update(output_price=1e6)
    alias = Alias.objects.create(name="chat", model="m")
    originals = [ended(choice, settings) for settings, choice, _ in PAIRS]
    ended(settings={"prompt": [1, 2]})
    operator, reader, viewer = member("Operator"), member("Viewer", "Prompt reader"), member("Viewer")
    assert start(viewer).status_code == 403
    page = start(operator).url
    for row, (_, _, choice) in zip(Request.objects.queued().order_by("line").claim(candidate, 99), PAIRS, strict=True):
        assert row.spec.pinned[0][0] == 41 and row.spec.params.temperature == 0.5
        row.output = choice and [choice]
        row.finish(Status.COMPLETED) if choice else row.finish(Status.FAILED, INTERNAL)
    process_batches()

    export = page.replace("change/", "report.jsonl").replace("_5F", "_")
    head, *pairs = map(json.loads, streamed(reader.get(export)).splitlines())
    counts = {"pairs": 7, "identical": 2, "structured": 2, "with_calls": 2, "same_calls": 1, "left_out": 1}
    assert counts.items() <= head.items()
    assert [head[side][name] for side in ("original", "candidate") for name in ("valid_structured", "errors")] == [
        2,
        0,
        1,
        1,
    ]
    assert (head["original"]["cost"], head["candidate"]["cost"]) == (4 + 18 + 8 + 8, 2 * (4 + 20 + 8 + 3 + 2))
    assert [pair["original"]["id"] for pair in pairs] == [row.pk for row in originals]
    assert pairs[1]["candidate"]["answers"][0]["text"] == "<i>private one three"
    shown = reader.get(page)
    assert shown.context["pairs"][0]["original"] == originals[5] and "<i>" not in shown.text
    assert '&lt;i&gt;private one t<mark class="c-differs">hree</mark>' in shown.text

    copy = pairs[1]["candidate"]["id"]
    for client in (operator, viewer):
        assert b"private" not in streamed(client.get(export))
        for path in (page, TRIALS, "/admin/jobs/request/", f"/admin/jobs/request/{copy}/change/"):
            assert "private" not in client.get(path).text
    assert not own_key(User.objects.get(username="user-Operator")).requests.exists()  # which its token could read
    assert set(Charge.objects.filter(batched=True).values_list("key_id", flat=True)) == {Batch.objects.get().key_id}
    assert Batch.objects.get().key.name == "Console: user-Operator (trials)"

    move, form = export.replace("report.jsonl", f"move/{alias.pk}"), opened(operator, page, f"move-{alias.pk}")
    assert reader.post(move, form).status_code == 403
    operator.post(move, {"seen": "long ago"})
    assert Alias.objects.get().model == "m"
    operator.post(move, form)
    assert (Alias.objects.get().model, Alias.objects.get().previous.model) == ("new", "m")


def test_the_newest_that_match_and_can_be_replayed_are_chosen(ended, new_request, candidate, admin_client, model):
    assert "No stored request matches" in start(admin_client).text
    alias, unused = (Alias.objects.create(name=name, model="m") for name in ("chat", "unused"))
    first, second, third = ended(alias="chat"), ended(said("a needle")), ended()
    ended(store=False), new_request()
    for fields, expected in (
        ({"count": 2}, [second, third]),
        ({"alias": alias.pk}, [first]),
        ({"alias": unused.pk}, [first, second, third]),
        ({"q": "needle", "model": model.pk}, [second]),
    ):
        assert admin_client.get(f"{TRIALS}new/", fields).status_code == 200
        start(admin_client, **fields)
        assert copied() == [row.pk for row in expected]
        for row in Request.objects.claimable(candidate.model_id).claim(candidate, 9):
            answered(row)
    assert {batch.key.owner.username for batch in Batch.objects.all()} == {"admin"}
    assert "needle" not in Batch.objects.latest("created_at").trial.chosen


def test_a_deleted_original_and_a_cancelled_row_are_in_no_figure(ended, candidate, admin_client):
    gone, *_ = (ended() for _ in range(3))
    page = admin_client.post(f"{TRIALS}start/", {"candidate": "new", "count": 9}).url
    gone.remove()
    process_batches()
    answered(Request.objects.queued().claim(candidate)[0])
    Batch.objects.get().cancel()
    process_batches()
    report = admin_client.get(page).context["report"]
    assert (report.pairs, report.identical, report.left_out, report.candidate.errors) == (1, 1, 2, 0)


def test_a_trial_ends_though_its_candidate_is_stopped_before_it_begins(ended, candidate, admin_client):
    ended(settings=JSON)
    page = admin_client.post(f"{TRIALS}start/", {"candidate": "new", "count": 9}).url
    candidate.model.stop()
    process_batches()
    report = admin_client.get(page).context["report"]
    assert (report.pairs, report.candidate.valid, list(report.errors)) == (1, 0, ["model_not_found"])


def test_the_key_of_a_trial_on_hidden_content_can_be_given_no_secret(ended, candidate, member, client):
    ended()
    start(operator := member("Operator"))
    key, bearer = Batch.objects.get().key, {"Authorization": f"Bearer {ApiKey(name='deploy', operator=True).issue()}"}
    assert client.generic("POST", f"/api/keys/{key.pk}/rotate", headers=bearer).status_code == 400
    assert operator.post(f"/admin/accounts/apikey/{key.pk}/rotate/", {"overlap": 0}).status_code == 404
    assert "/rotation/" not in operator.get(f"/admin/accounts/apikey/{key.pk}/change/").text


def test_only_the_whole_is_a_hundred_per_cent():
    assert [share(part) for part in (0.996, 0.99999, 1)] == ["99.6%", "99.9%", "100%"]


@pytest.mark.django_db(transaction=True)
def test_one_trial_replays_pictures_and_vectors(new_request, app_key, candidate, admin_client):
    intake = Intake(app_key.pk, str)
    parsed = intake.read(json.dumps(WITH_PICTURE["chat"] | {"model": "m"}).encode(), PROTOCOLS["chat"])
    seen = new_request(
        kind="chat", body=parsed.body, spec=parsed.spec, has_media=True, status="completed", output=[said()]
    )
    Link.attach(intake.links, seen.pk)
    new_request(kind=embeddings.PROTOCOL.kind, body={"input": "a"}, status="completed", pooled=Pooled(pack("<f", 1), 1))
    page = start(admin_client).url
    chat, vector = Batch.objects.get().requests.order_by("line")
    assert (chat.kind, chat.links.get().file, chat.links.get().key) == ("chat", seen.links.get().file, chat.key)
    Request.objects.filter(pk=chat.pk).update(status="completed", output=[said()])
    Request.objects.filter(pk=vector.pk).update(status="completed", pooled=Pooled(pack("<f", 0.75), 1))
    process_batches()
    assert "by at most 0.25" in admin_client.get(page).text
    lines = streamed(admin_client.get(f"{TRIALS}{chat.batch_id}/report.jsonl")).splitlines()
    assert [json.loads(line)["verdict"] for line in lines[1:]] == ["identical", "different"]
