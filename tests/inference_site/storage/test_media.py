"""Media is stored once for each content, for as long as a request uses it, whatever happens at the same moment."""

import errno

import pytest
from django.core.files.storage import FileSystemStorage, default_storage
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import INTERNAL, ApiError, Failure
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request, Status
from inference_site.media import store
from inference_site.media.models import Link, MediaFile
from inference_site.monitoring.reaper import Reaper
from tests.inference_site.conftest import claim
from tests.media import encoded, picture

pytestmark = pytest.mark.usefixtures("redis", "files")
PNG = encoded(picture(20, 10))


@pytest.fixture
def key(new_request):
    return new_request().key


@pytest.fixture
def other_key(db):
    key = ApiKey(name="another app")
    key.issue()
    return key


@pytest.fixture
def send(new_request, key):
    def send(key=key, **fields):
        link = store.keep(PNG, "image", key.pk)
        request = new_request(key=key, has_media=True, **fields)
        Link.attach([link], request.pk)
        return request

    return send


def content_of(request):
    (file,) = request.links.by_source().values()
    return file.read()


def before(monkeypatch, method, action):
    """Runs `action` just before the storage's next call of `method`."""
    original = getattr(FileSystemStorage, method)

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(FileSystemStorage, method, original)
        action()
        return original(*args, **kwargs)

    monkeypatch.setattr(FileSystemStorage, method, interrupted)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_the_same_bytes_are_stored_once_and_go_with_their_last_request(send, other_key, files):
    requests = [send(), send(), send(other_key)]
    store.sweep()
    for request in requests:
        assert files() == [PNG] == [content_of(request)]
        dispatch.delete(request)
    assert (files(), MediaFile.objects.count(), Link.objects.count()) == ([], 0, 0)


def test_a_key_owns_a_file_only_while_one_of_its_own_requests_has_it(send, key, other_key):
    ours, digest = send(), MediaFile.objects.get().digest
    assert Link.to_own(other_key.pk, digest, "") is None
    send(other_key)
    dispatch.delete(ours)
    assert [MediaFile.objects.owned_by(who.pk).count() for who in (key, other_key)] == [0, 1]


def test_bytes_that_are_sent_again_while_they_are_being_removed_survive(send, files, monkeypatch):
    first, later = send(), []
    before(monkeypatch, "delete", lambda: later.append(send()))
    dispatch.delete(first)
    assert files() == [PNG] == [content_of(later[0])]


def test_bytes_that_are_held_for_a_new_request_survive_the_deletion_of_the_old_one(send, key, files):
    first = send()
    link = store.keep(PNG, "image", key.pk)
    dispatch.delete(first)
    assert files() == [PNG] == [link.file.read()]


def test_duplicates_that_are_written_together_end_as_one_file(send, files, monkeypatch):
    duplicates = []
    before(monkeypatch, "save", lambda: duplicates.append(send()))
    duplicates.append(send())
    store.sweep()
    assert files() == [PNG] and list(map(content_of, duplicates)) == [PNG, PNG]


def test_what_a_dead_process_held_is_removed_when_the_hold_runs_out(key, files):
    link = store.keep(PNG, "image", key.pk)
    Reaper().reap()
    store.sweep()
    assert files() == [PNG]
    Link.objects.update(held_until=timezone.now())
    with pytest.raises(ApiError):
        Request(id="late", key=key).insert([link], admit=lambda: None)
    Reaper().reap()
    store.sweep()
    assert (files(), Request.objects.filter(pk="late").count()) == ([], 0)


def test_bytes_whose_row_was_swept_while_they_were_written_are_removed(key, files, monkeypatch):
    def outlast_the_hold():
        Link.objects.update(held_until=timezone.now())
        store.sweep()

    before(monkeypatch, "save", outlast_the_hold)
    with pytest.raises(ApiError, match="full or failing"):
        store.keep(PNG, "image", key.pk)
    assert (files(), MediaFile.objects.count()) == ([], 0)


def test_a_full_disk_is_a_503_whether_or_not_another_key_has_the_bytes(send, key, other_key, files, monkeypatch):
    send(other_key)
    before(monkeypatch, "save", fill_disk)
    with pytest.raises(ApiError) as raised:
        store.keep(PNG, "image", key.pk)
    assert (raised.value.failure.status, raised.value.failure.code) == (503, "storage_unavailable")
    store.sweep()
    assert (files(), MediaFile.objects.count()) == ([PNG], 1)


def test_a_removal_that_fails_is_tried_again(send, files, monkeypatch):
    request = send()
    before(monkeypatch, "delete", fill_disk)
    dispatch.delete(request)
    assert files() == [PNG]
    Link.objects.update(held_until=timezone.now())
    store.sweep()
    assert files() == []


def test_a_lost_file_is_reported_and_can_be_sent_again(send):
    request = send()
    default_storage.delete(MediaFile.objects.get().name)
    with pytest.raises(ApiError, match="missing or damaged"):
        content_of(request)
    assert content_of(send()) == PNG


def test_media_that_was_not_to_be_stored_goes_even_if_no_one_collects_the_answer(send, files):
    send(store=False, status="cancelled", finished_at=timezone.now())
    Reaper().reap()
    store.sweep()
    assert files() == []


@pytest.mark.parametrize(("failure", "kept"), [(Failure(400, "invalid_value", "No."), []), (INTERNAL, [PNG])])
def test_a_refused_request_keeps_no_media(send, replica, files, failure, kept):
    assert claim(send().id, replica).finish(Status.FAILED, failure)
    store.sweep()
    assert files() == kept


def test_only_the_attempt_with_the_claim_records_what_a_url_gave(new_request, replica, files):
    request, newer = new_request(has_media=True), encoded(picture(10, 20))
    stale = claim(request.id, replica)
    Request.objects.requeue()
    successor = claim(request.id, replica)
    assert successor.attach(store.keep(newer, "image", request.key_id, "https://example.com/a"))
    assert not stale.attach(store.keep(PNG, "image", request.key_id, "https://example.com/a"))
    store.sweep()
    assert files() == [newer] == [content_of(request)]
