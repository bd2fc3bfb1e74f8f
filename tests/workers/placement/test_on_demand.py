"""Models that follow demand, on real nodes and tables: what callers, probes and operators see of them."""

from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from inference_site.common.datadir import DataDir
from inference_site.jobs import dispatch
from inference_site.monitoring.reaper import Reaper
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Node
from inference_site.registry.placements import Placement, PlacementStatus
from tests.batch_files import jsonl
from tests.inference_site.conftest import app_key, files, model, new_batch, new_request, redis, redis_url  # noqa: F401
from tests.inference_site.console.conftest import opened
from tests.workers.placement.fleet import ONE_GIB, fleet  # noqa: F401
from workers.node.sizing_process import SizingAnswer

pytestmark = pytest.mark.filterwarnings("ignore:No directory at")


def ago(seconds):
    return timezone.now() - timedelta(seconds=seconds)


def is_left_waiting(request):
    Reaper().reap()
    request.refresh_from_db()
    return request.status == "queued"


@pytest.fixture
def asleep(fleet, settings):
    settings.REPLICA_WAIT_SECONDS = 0
    fleet.save(on_demand=True, idle_seconds=60)
    fleet.start("a")
    return fleet


def test_it_loads_for_a_request_that_waits_for_it_and_unloads_once_it_is_idle(asleep, new_request):
    assert (asleep.replica(), asleep.model.state, asleep.model.is_up()) == (None, "unloaded", True)
    request = new_request()
    asleep.reconcile()
    assert asleep.model.state == "loading" and is_left_waiting(request)
    asleep.load()
    request.delete()
    for idle, state in ((59, "ready"), (61, "draining")):
        asleep.replica().beat(None, ago(idle))
        asleep.reconcile()
        assert asleep.model.state == state
    asleep.finish_draining()
    assert asleep.model.state == "unloaded" and not Placement.objects.exists()
    assert asleep.model.known_info().max_model_len == 100
    asleep.save(max_model_len=50)
    assert asleep.model.known_info() is None and asleep.replica() is None


def test_a_batch_or_a_tokenizers_call_loads_it_too(asleep, new_batch):
    assert dispatch.call_for(asleep.model)
    asleep.reconcile()
    asleep.load()
    assert not dispatch.call_for(asleep.model)
    other = ServedModel.objects.create(name="other", source="owner/other", on_demand=True)
    asleep.join("b")
    new_batch(jsonl([{"model": "other", "prompt": "a"}]))
    asleep.reconcile()
    assert asleep.replica("b").model == other


def test_the_next_model_starts_only_once_the_evicted_ones_process_has_gone(asleep, new_request, admin_client):
    other = ServedModel.objects.create(name="<i>other</i>", source="owner/other", on_demand=True)
    new_request()
    asleep.reconcile()
    asleep.load()
    waiting = new_request(model=other)
    asleep.reconcile()
    page = admin_client.get("/admin/nodes/").text
    assert other.state == "waiting" and is_left_waiting(waiting)
    assert "It is next on a, when the turn of m is over." in page and "&lt;i&gt;other" in page and "<i>o" not in page
    Replica.objects.update(ready_at=ago(200))
    asleep.reconcile()
    assert list(Replica.objects.values_list("model__name", "state")) == [("m", "draining")] and is_left_waiting(waiting)
    asleep.finish_draining()
    assert asleep.replica().model == other and asleep.model.state == "waiting"


def test_one_that_cannot_be_sized_has_failed_before_any_request_and_until_it_is_saved(asleep, new_request):
    asleep.size = lambda job: SizingAnswer(problem="owner/m isn't on the hub.")
    asleep.save()
    assert (asleep.model.state, asleep.model.is_broken(), asleep.model.is_up()) == ("failed", True, False)
    assert not is_left_waiting(new_request()) and not dispatch.call_for(asleep.model)
    asleep.size = lambda job: ONE_GIB
    asleep.save()
    assert (asleep.model.state, asleep.model.is_broken(), asleep.model.is_up()) == ("unloaded", False, True)


def test_one_that_fails_to_load_is_tried_on_another_node_and_then_again_with_no_request(asleep, new_request):
    asleep.join("b")
    request = new_request()
    asleep.reconcile()
    asleep.replica().end("Its weights are damaged.", failed=True)
    assert is_left_waiting(request)
    asleep.reconcile()
    asleep.fail("b")
    assert not is_left_waiting(request) and not Placement.objects.exists()
    asleep.nodes["b"]._sizer._attempts[asleep.model.pk].backoff.note_exit(healthy=True)
    asleep.reconcile()
    asleep.load("b")
    assert [replica.state for replica in asleep.model.replicas.all()] == ["ready"]


def test_callers_do_not_wait_for_ever_for_one_whose_loads_keep_dying_or_whose_nodes_are_gone(asleep, new_request):
    request = new_request()
    asleep.reconcile()
    for _ in range(4):
        asleep.kill()
    assert is_left_waiting(request)
    asleep.kill()
    assert not is_left_waiting(request)
    Replica.objects.all().delete()
    assert is_left_waiting(request := new_request())
    Node.objects.update(heard_at=ago(60))
    assert not is_left_waiting(request)


def test_when_the_node_that_plans_dies_another_plans_and_takes_its_model(fleet):
    fleet.save(min_replicas=1)
    fleet.start("a", "b")
    fleet.load()
    dead = fleet.nodes.pop("a")
    Node.objects.filter(name="a").update(heard_at=ago(60))
    fleet.reconcile()
    assert fleet.replica("b") is None  # only the node's own process is silent so far
    fleet.end()
    assert fleet.replica("b")
    fleet.nodes["a"] = dead
    fleet.reconcile()
    assert not dead._slots.workers and list(Placement.objects.values_list("node", flat=True)) == ["b"]


def test_a_model_grows_to_its_most_while_requests_queue_up_and_shrinks_once_they_are_gone(fleet, new_request):
    fleet.save(max_replicas=2)
    fleet.start("a", "b", "c")
    fleet.load()
    for _ in range(20):
        new_request()
    fleet.reconcile()
    assert Replica.objects.count() == 1
    PlacementStatus.objects.update(short_since=ago(5).timestamp())
    fleet.reconcile()
    fleet.load("b")
    assert sorted(Replica.objects.values_list("node", flat=True)) == ["a", "b"]
    fleet.model.requests.all().delete()
    fleet.reconcile()
    assert Replica.objects.ready().count() == 2
    fleet.save(idle_seconds=0)
    assert [fleet.replica(node).state for node in "ab"] == ["ready", "draining"]


def test_the_form_takes_labels_as_they_are_typed_and_shows_them_again(model, admin_client):
    path = f"/admin/registry/servedmodel/{model.pk}/change/"
    typed = {"on_demand": "on", "idle_seconds": "", "node_labels": " gpu, zone=a  gpu", "_unchecked": "on"}
    assert "A label is" in admin_client.post(path, opened(admin_client, path) | {"node_labels": "<b>"}).text
    assert admin_client.post(path, opened(admin_client, path) | typed).status_code == 302
    assert admin_client.post(path, opened(admin_client, path) | {"max_replicas": 2}).status_code == 302
    model.refresh_from_db()
    assert (model.on_demand, model.idle_seconds, model.node_labels) == (True, 300, ["gpu", "zone=a"])
    assert opened(admin_client, path)["node_labels"] == ["gpu, zone=a"] and model.max_replicas == 2


def test_a_refusal_lapses_when_a_node_comes_that_can_run_the_model(fleet, admin_client):
    fleet.start("small", gib=0.5)
    assert fleet.model.is_broken() and "RAM has 0.5 GiB left" in fleet.model.best_replica().error
    fleet.join("large", 2, ["fast"])
    fleet.reconcile()
    assert [(one.node, one.state) for one in Replica.objects.all()] == [("large", "loading")]
    page = admin_client.get("/admin/nodes/").text.replace("\xa0", " ")
    assert "fast" in page and "1.0 GB of 2.0 GB left" in page and "On small: It doesn" in page


@pytest.mark.parametrize(
    "change",
    [{"temperature": 0.5}, {"name": "n"}, {"idle_seconds": 999}, {"max_replicas": 2}, {"node_labels": ["x"]}],
    ids=min,
)
def test_a_change_that_the_engine_never_sees_reloads_nothing(fleet, change):
    fleet.join("a", 4, ["x"])
    fleet.reconcile()
    fleet.load()
    fleet.save(**change)
    assert [replica.state for replica in Replica.objects.all()] == ["ready"] and not fleet.model.is_untested


@pytest.mark.parametrize(
    "bad",
    [
        {"idle_seconds": -1},
        {"min_replicas": 0},
        {"min_replicas": 1, "on_demand": True},
        {"max_replicas": 1, "min_replicas": 2},
        {"max_replicas": 10**6},
        *(
            {"node_labels": labels}
            for labels in ("gpu", {"a": 1}, [1], [""], ["a b"], ["a\0"], ["a" * 101], ["a"] * 33)
        ),
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(db, bad):
    with pytest.raises(ValidationError) as raised:
        ServedModel(source="owner/a", **bad).full_clean()
    assert list(raised.value.message_dict) == [next(iter(bad))]


def test_nodes_that_share_a_data_folder_get_names_of_their_own_and_the_same_ones_again(tmp_path):
    (folder := DataDir(tmp_path)).prepare()
    with folder.worker_name() as first, folder.worker_name() as second:
        assert len({first, second, folder.node_name}) == 3
    with folder.worker_name() as again:
        assert again == first
