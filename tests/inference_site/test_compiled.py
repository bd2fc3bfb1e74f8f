"""A compiled query does what its queryset would."""

from datetime import timedelta

import pytest
from django.db import IntegrityError, transaction
from django.utils import timezone

from inference_site.common.errors import INTERNAL
from inference_site.db.compiled import compiled, insert
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceOutput

AWKWARD = 'it\'s 100%s "é" ?'


def since(name, moment):
    return Request.objects.filter(model_name=name, created_at__gte=moment).order_by("created_at")


def columns(row):
    return {name: value for name, value in vars(row).items() if name != "_state"}


@pytest.fixture
def rows(new_request):
    start = timezone.now()
    names = ["m", AWKWARD] * 3
    return [new_request(model_name=name, created_at=start + timedelta(hours=n)) for n, name in enumerate(names)]


@pytest.mark.parametrize(
    ("shape", "read"),
    [
        (lambda found: found, columns),
        (lambda found: found.defer("body", "spec"), columns),
        (lambda found: found.values_list("stream", "key__name", "created_at", "spec", "output"), tuple),
        (lambda found: found.values_list("created_at", flat=True), str),
        (lambda found: found.order_by().counted(), int),
    ],
)
def test_it_selects_what_its_queryset_does(rows, shape, read):
    query = compiled(lambda name, moment: shape(since(name, moment)))
    for arguments in ((name, row.created_at) for name in ("m", AWKWARD, "") for row in rows):
        expected = [read(one) for one in shape(since(*arguments))]
        assert [read(one) for one in query(*arguments).all()] == expected
        assert [read(one) for one in query(*arguments).all(2)] == expected[:2]
    assert query("m", rows[0].created_at).first() == shape(since("m", rows[0].created_at))[0]


def test_it_updates_only_the_rows_that_match(rows):
    query = compiled(since)
    changes = {"output": [ChoiceOutput([1], AWKWARD)], "error": INTERNAL, "finished_at": timezone.now(), "stream": True}
    assert query(AWKWARD, rows[2].created_at).update(**changes) == 2
    assert query(AWKWARD, rows[4].created_at).update(**changes | {"error": None}) == 1
    assert query("another", rows[0].created_at).update(**changes) == 0
    found = list(Request.objects.order_by("created_at").values(*changes))
    untouched = dict.fromkeys(changes) | {"stream": False}
    assert found == [untouched, untouched, untouched, changes, untouched, changes | {"error": None}]


def test_a_query_that_would_go_wrong_quietly_is_refused(db):
    with pytest.raises(AssertionError, match="a value that changes"):
        compiled(lambda name: since(name, timezone.now()))("m").all()
    with pytest.raises(AssertionError, match="NULL"):
        compiled(since)("m", None)


def test_an_inserted_row_is_as_a_saved_one(rows):
    saved = Request.objects.get(pk=rows[1].pk)
    insert(twin := Request(**columns(saved) | {"id": "twin"}))
    assert twin.is_stored and columns(Request.objects.get(pk="twin")) == columns(saved) | {"id": "twin"}
    with transaction.atomic():
        with pytest.raises(IntegrityError):
            insert(twin)
        assert transaction.get_rollback()
