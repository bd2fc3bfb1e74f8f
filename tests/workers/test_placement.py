import pytest

from engine import LoadError
from engine.sizing import GIB, Needs
from inference_site.registry.models import Replica, ServedModel
from tests.inference_site.conftest import INFO
from tests.workers.nvidia import pretend_cards
from workers.cards import Card, usable_cards
from workers.placement import place

pytestmark = pytest.mark.django_db

SMALL, LARGE = Needs(GIB, 3 * GIB, GIB), Needs(16 * GIB, 18 * GIB, 16 * GIB)


def cards(*free, total=80):
    return [Card(index, f"GPU-{index}", total * GIB, size * GIB) for index, size in enumerate(free)]


def begin(name, node="here", **settings):
    return Replica.begin(ServedModel.objects.get_or_create(name=name, source=name, **settings)[0], node)


def placed(replica, needs, on):
    load = place(replica, needs, on)
    assert load.config.device == "cuda"
    return load.gpu, round(load.config.gpu_memory_utilization * on[0].total_bytes / GIB)


def test_small_models_that_start_together_share_a_card_until_it_is_full():
    assert [placed(begin(name), SMALL, cards(22, total=24))[1] for name in "abc"] == [8, 8, 6]
    with pytest.raises(LoadError, match=r"GPU 0 has 0\.0 GiB left, and it needs 3\.0 GiB"):
        placed(begin("d"), SMALL, cards(22, total=24))


def test_replicas_of_one_model_go_one_to_a_card_before_they_share():
    assert [placed(begin("a"), SMALL, cards(20, 80, 40))[0] for _ in range(4)] == ["GPU-1", "GPU-2", "GPU-0", "GPU-1"]


def test_a_large_model_takes_most_of_the_card_with_the_most_room():
    assert placed(begin("a"), LARGE, cards(50, 79)) == ("GPU-1", 72)


def test_a_card_too_small_for_the_context_is_the_last_choice():
    placed(begin("a"), SMALL, cards(0, 80))
    assert placed(begin("a"), LARGE, cards(20, 80))[0] == "GPU-1"
    assert placed(begin("b"), LARGE, cards(20, 80)) == ("GPU-0", 20)


def test_a_share_or_a_cache_size_that_was_asked_for_is_given_exactly():
    assert placed(begin("a", gpu_memory_utilization=0.75), SMALL, cards(80)) == ("GPU-0", 60)
    assert placed(begin("b", kv_cache_memory_bytes=GIB), SMALL, cards(80)) == ("GPU-0", 4)
    with pytest.raises(LoadError, match=r"16\.0 GiB left, and it needs 40\.0 GiB.*gpu_memory_utilization"):
        placed(begin("c", gpu_memory_utilization=0.5), SMALL, cards(80))


def test_a_loaded_replica_counts_once_and_an_ended_one_or_another_nodes_not_at_all():
    placed(begin("far", node="elsewhere"), LARGE, cards(80))
    placed(first := begin("a"), LARGE, cards(80))
    first.become_ready(INFO)
    assert placed(begin("b"), SMALL, cards(8)) == ("GPU-0", 8)
    first.end()
    assert placed(begin("c"), LARGE, cards(80)) == ("GPU-0", 72)


@pytest.mark.parametrize(
    ("visible", "indices"), [(None, [0, 3]), ("", []), ("-1", []), ("3, 1", [3]), ("GPU-aa", [0]), ("MIG-aa", [])]
)
def test_only_cards_that_are_visible_new_enough_and_measurable_are_used(tmp_path, monkeypatch, visible, indices):
    report = ["0, GPU-aaa, 9.0, 81559, 80000", "1, GPU-b, 7.5, 15360, 15000", "2, GPU-c, 12.1, [N/A], [N/A]"]
    monkeypatch.setenv("PATH", pretend_cards(tmp_path, *report, "3, GPU-d, 12.0, 2048, 1024")["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    known = {0: Card(0, "GPU-aaa", 81559 * 2**20, 80000 * 2**20), 3: Card(3, "GPU-d", 2 * GIB, GIB)}
    assert usable_cards() == [known[index] for index in indices]


def test_a_machine_with_no_driver_has_no_cards(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert usable_cards() == []
