"""Committing pooling requests together, and who may see their vectors."""

import struct

import pytest

from inference_site.console import export
from inference_site.jobs.models import Request
from inference_site.jobs.pooled_results import complete_pooling
from inference_site.jobs.pooling import Pooled
from inference_site.usage.models import Charge
from tests.inference_site.conftest import claim
from tests.inference_site.console.conftest import REQUESTS, exported, member  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:No directory at")
POOLED = Pooled(struct.pack("<2f", 0.125, 0.875), 2)


@pytest.fixture
def computed(new_request, replica):
    def create():
        row = claim(new_request(kind="embedding", body={"input": "a secret"}).id, replica)
        row.pooled, row.prompt_tokens = POOLED, 5
        return row, [5]

    return create


def test_an_attempt_that_lost_its_claim_changes_nothing_and_a_deleted_request_is_still_charged(computed):
    kept, requeued, deleted = rows = [computed() for _ in range(3)]
    Request.objects.filter(pk=requeued[0].pk).requeue()
    deleted[0].remove()
    assert complete_pooling(rows) == 1
    stored = {row.pk: (row.status, row.pooled) for row in Request.objects.all()}
    assert stored == {kept[0].pk: ("completed", POOLED), requeued[0].pk: ("queued", None)}
    assert complete_pooling([kept]) == 0
    assert list(Charge.objects.values_list("requests", "prompt_tokens")) == [(2, 10)]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("may_read", [False, True])
def test_vectors_are_content_that_only_a_prompt_reader_sees(computed, member, monkeypatch, may_read):  # noqa: F811
    monkeypatch.setattr(export, "CHUNK_BYTES", 1)
    complete_pooling(rows := [computed() for _ in range(3)])
    client = member("Viewer", *["Prompt reader"] * may_read)
    lines, page = exported(client), client.get(f"{REQUESTS}{rows[0][0].pk}/change/").text
    assert [line["id"] for line in lines] == [row.pk for row, _ in reversed(rows)]
    assert [part in text for text in (str(lines), page) for part in ("0.125, 0.875", "a secret")] == [may_read] * 4
