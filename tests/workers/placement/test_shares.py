"""Replicas get their devices and shares from a real node's estimates, of configs alone, on pretended GPUs and RAM."""

import json
import subprocess
import sys
from datetime import timedelta

import pytest
from django.utils import timezone

from engine import LoadError
from engine.bench.gpu.plan import LLAMA_8B, QWEN3_SMALLEST, shape
from engine.host import machine
from engine.loader.estimate import ResolvedModel
from engine.loader.memory.sizing import GIB, DeviceMemory
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.placements import PlacementStatus
from tests.inference_site.conftest import INFO, model, redis, redis_url  # noqa: F401
from tests.workers.nvidia import H100, UNUSABLE, needs_torch_with_cuda, pretend_gpus
from tests.workers.placement.fleet import fleet  # noqa: F401
from workers.devices.node_report import NodeMeter
from workers.node.node import NodeProcess
from workers.node.sizing_process import size
from workers.replica.worker import _load_command

SHAPES = {
    "tiny": shape("llama", 30, 576, 9, 3, 64, 1536, 49152) | {"max_position_embeddings": 8192},
    "small": QWEN3_SMALLEST | {"max_position_embeddings": 40960},
    "large": LLAMA_8B | {"max_position_embeddings": 131072},
}


class Node:
    """Registers models, and returns the replicas that its node starts for them."""

    def __init__(self, fleet, folder, monkeypatch):
        self._fleet, self._folder = fleet, folder
        self.available, fleet.size = 100 * GIB, size
        fleet.model.stop()
        monkeypatch.setattr(machine, "available_memory", lambda: self.available)
        monkeypatch.setattr("engine.host.driver.CONTROL_DEVICE", folder / "absent")
        monkeypatch.setattr("workers.devices.node_report.GPU_SECONDS", 0)
        monkeypatch.setattr("workers.node.launchers.python", lambda *_: ["/bin/sleep", "600"])
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def has_gpus(self, *free, total=80):
        pretend_gpus(self._folder, *(f"{i}, GPU-{i}, 9.0, {total * 1024}, {n * 1024}" for i, n in enumerate(free)))

    def register(self, kind, name=None, **settings):
        (folder := self._folder / kind).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(SHAPES[kind]))
        return ServedModel.objects.create(name=name or kind, source=str(folder), **settings)

    def start(self, *given, **settings):
        return self.start_together(self.register(*given, **settings))[0]

    def start_together(self, *models):
        """Returns their live replicas. Raises `LoadError` if one is refused."""
        if not self._fleet.nodes:
            self._fleet.nodes["here"] = NodeProcess("here")
        (meter := self._fleet.nodes["here"]._meter).measure()
        self._fleet.reconcile()
        meter.measure()
        self.report = meter.report
        replicas = list(Replica.objects.filter(model__in=models).exclude(state="stopped").order_by("pk"))
        for replica in replicas:
            if replica.error:
                raise LoadError(replica.error)
            if share := (config := _load_command(replica).config).memory_bytes:
                total = self.report.memories[-1].total_bytes
                memory = DeviceMemory(total_bytes=total, free_bytes=total, is_gpu=config.device == "cuda")
                replica.context, replica.gib = ResolvedModel.of(config).estimate(memory).fit(share).context, share / GIB
        return replicas


@pytest.fixture
def node(fleet, tmp_path, monkeypatch):
    return Node(fleet, tmp_path, monkeypatch)


def usable_gpus():
    return [(one.device, one.uuid, one.total_bytes, one.free_bytes) for one in NodeMeter("here").report.memories[1:]]


def test_cpu_models_do_not_count_each_others_untouched_caches_as_free(node):
    node.available = 16 * GIB
    (first := node.start("small", "a")).become_ready(INFO)
    second = node.start("small", "b")
    assert first.context == 40960 > second.context and first.gib + second.gib <= 16
    with pytest.raises(LoadError, match=r"doesn't fit in this node's memory.*Other replicas hold"):
        node.start("small", "c")
    assert node.report.memories[0].free_bytes == 16 * GIB - first.ram_bytes - second.ram_bytes


def test_memory_that_a_replica_has_filled_counts_once(node, monkeypatch):
    node.available = 23 * GIB
    (first := node.start("small", "a")).become_ready(INFO)
    first.report_engine(1)
    node.available -= 9 * GIB
    monkeypatch.setattr(machine, "process_memory", lambda pid: 9 * GIB)
    assert node.start("small", "b").context == 40960


def test_what_a_workers_engine_has_taken_is_read_from_the_system():
    script = "kept = bytearray(b'x') * 2**27; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as worker:
        worker.stdout.readline()
        taken = machine.process_memory(worker.pid)
        worker.communicate(b"\n")
    assert 2**27 < taken < 2**28 and machine.process_memory(worker.pid) == 0


def test_a_shortened_model_leaves_room_for_a_small_one_within_the_nodes_limit(node, settings):
    settings.NODE_MEMORY_BYTES = 10**10
    first, later = node.start("small"), node.start("tiny")
    assert 20_000 < first.context < 40960 and later.context == 8192
    assert first.ram_bytes + later.ram_bytes <= 10**10


def test_replicas_that_start_together_divide_the_memory(node, settings):
    settings.NODE_MEMORY_BYTES = 16 * GIB
    one, two, tiny = node.start_together(node.register("small", replica_count=2), node.register("tiny"))
    assert one.context == two.context > 10_000 and tiny.context == 8192
    assert one.gib + two.gib + tiny.gib <= 16


def test_a_replica_that_dies_keeps_its_context_and_one_that_is_restarted_may_grow(node):
    node.available = 10 * GIB
    first = node.start("small")
    node.start("tiny")
    for node.available in (10 * GIB, 50 * GIB):
        first.model.replicas.end("The engine was killed.")
        assert node.start_together(first.model)[0].context == first.context < 40960
    first.model.restart()
    node.start_together(first.model)
    assert node.start_together(first.model)[-1].context == 40960


def test_a_model_on_demand_has_the_same_context_whatever_else_is_loaded(node, settings):
    settings.NODE_MEMORY_BYTES = 12 * GIB
    tiny, small = (node.register(kind, on_demand=True) for kind in ("tiny", "small"))
    contexts = []
    for called in (small, tiny, small):
        PlacementStatus.record(called.pk, called_at=timezone.now())
        node.start_together(called)
        Replica.objects.filter(state="draining").end()
        (replica,) = node.start_together(called)
        contexts.append(replica.context)
        replica.become_ready(INFO)
        replica.beat(None, timezone.now() - timedelta(seconds=60))
        PlacementStatus.objects.update(called_at=None)
    assert contexts[0] == contexts[2] > 20_000 and contexts[1] == 8192


@pytest.mark.parametrize("setting", [{"max_model_len": 40960}, {"kv_cache_memory_bytes": 9 * GIB}])
def test_a_setting_that_cannot_fit_is_refused_by_name_and_reserves_nothing(node, setting):
    node.available = 8 * GIB
    with pytest.raises(LoadError, match=rf"RAM has 8\.0 GiB left.*Set {min(setting)} to \d+ or less"):
        node.start("small", **setting)
    assert Replica.objects.get().ram_bytes == 0


def test_a_machine_with_no_driver_uses_the_cpu_without_a_word(node, caplog):
    assert node.start("tiny").ram_bytes and "CPU" not in caplog.text and usable_gpus() == []


@needs_torch_with_cuda
class TestOnCards:
    def test_small_models_share_a_gpu_until_it_is_full(self, node):
        node.has_gpus(22, total=24)
        first, second = node.start("small", "a"), node.start("small", "b")
        assert first.context == second.context == 40960 and first.gib + second.gib == 22
        with pytest.raises(LoadError, match=r"GPU 0 has 0\.0 GiB left, and it needs 2\.\d GiB"):
            node.start("small", "c")

    def test_a_model_leaves_room_for_a_larger_one_that_starts_with_it(self, node):
        node.has_gpus(23, total=24)
        small, large = node.start_together(node.register("small"), node.register("large"))
        assert min(small.context, large.context) >= 4096 and small.gib + large.gib <= 23

    def test_replicas_of_one_model_go_one_to_a_gpu_before_they_share(self, node):
        node.has_gpus(20, 80, 40)
        replicas = node.start_together(node.register("small", replica_count=4))
        assert [one.gpu for one in sorted(replicas, key=lambda one: one.number)] == ["GPU-1", "GPU-2", "GPU-0", "GPU-1"]

    def test_a_large_model_takes_most_of_the_gpu_with_the_most_room(self, node):
        node.has_gpus(50, 79)
        large = node.start("large")
        assert (large.gpu, large.gib, large.context) == ("GPU-1", 72, 131072)

    def test_a_gpu_too_small_for_the_context_is_the_last_choice(self, node):
        node.has_gpus(22, 80)
        first, second = node.start("large", "a"), node.start("large", "b")
        assert (first.gpu, second.gpu, second.gib) == ("GPU-1", "GPU-0", 22) and second.context < first.context

    def test_a_share_or_a_cache_size_that_was_asked_for_is_given_exactly(self, node):
        node.has_gpus(80)
        assert node.start("small", "a", gpu_memory_utilization=0.75).gib == 60
        assert node.start("small", "b", kv_cache_memory_bytes=GIB).context == GIB // (28 * 2 * 8 * 128 * 2) // 32 * 32
        with pytest.raises(LoadError, match=r"15\.\d GiB left, and it needs 40\.0 GiB.*gpu_memory_utilization"):
            node.start("small", "c", gpu_memory_utilization=0.5)

    def test_what_a_killed_replica_still_holds_is_not_taken_for_another_programs(self, node):
        node.has_gpus(80)
        (first := node.start("large")).become_ready(INFO)
        node.has_gpus(8)
        node.start_together()
        first.model.stop()
        first.end("Its worker was killed by signal 9.")
        assert node.start("large", "next").gib == first.gib

    def test_a_loading_replica_and_a_loaded_one_count_once_and_a_stopped_one_not_at_all(self, node):
        node.has_gpus(80)
        first = node.start("large")
        node.has_gpus(40)
        node.start_together()
        assert node.report.memories[1].usable_bytes == 80 * GIB
        first.become_ready(INFO)
        node.has_gpus(8)
        assert node.start("small").gib == 8
        first.model.stop()
        first.end()
        node.has_gpus(80)
        assert node.start("large", "c").gib == 72

    @pytest.mark.parametrize("cause", UNUSABLE)
    def test_a_driver_that_cannot_be_used_gives_reserved_ram_and_one_line(self, node, tmp_path, caplog, cause):
        UNUSABLE[cause](tmp_path)
        load = _load_command(node.start("tiny"))
        assert (load.config.device, load.gpu) == ("cpu", None) and Replica.objects.get().ram_bytes
        [line] = [message for message in caplog.messages if not message.startswith("Loading")]
        assert line.startswith("tiny runs on the CPU, because") and cause in line
        with pytest.raises(LoadError, match=cause):
            node.start("tiny", "insistent", device="cuda")

    def test_a_driver_without_its_tool_gives_the_cpu_too(self, node, tmp_path, caplog):
        (tmp_path / "absent").touch()
        assert node.start("tiny").ram_bytes and "nvidia-smi can't be run" in caplog.text

    def test_a_torch_without_cuda_gives_the_cpu_too(self, node, tmp_path, monkeypatch, caplog):
        pretend_gpus(tmp_path, H100)
        monkeypatch.setattr("engine.host.driver._torch_cuda", lambda: None)
        assert node.start("tiny").ram_bytes and "built without CUDA" in caplog.text

    def test_a_gpu_that_reports_no_memory_is_left_to_the_engine(self, node, tmp_path):
        pretend_gpus(tmp_path, "0, GPU-c, 12.1, [N/A], [N/A]")
        config = _load_command(node.start("tiny")).config
        assert (config.device, config.memory_bytes) == ("cuda", None)

    @pytest.mark.parametrize(
        ("visible", "indices"), [(None, [0, 3]), ("", []), ("-1", []), ("3, 1", [3]), ("GPU-aa", [0]), ("MIG-aa", [])]
    )
    def test_only_gpus_that_are_visible_new_enough_and_measurable_are_used(
        self, node, tmp_path, monkeypatch, visible, indices
    ):
        report = ["0, GPU-aaa, 9.0, 81559, 80000", "1, GPU-b, 7.5, 15360, 15000", "2, GPU-c, 12.1, [N/A], [N/A]"]
        pretend_gpus(tmp_path, *report, "3, GPU-d, 12.0, 2048, 1024")
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        known = {0: ("GPU 0", "GPU-aaa", 81559 * 2**20, 80000 * 2**20), 3: ("GPU 3", "GPU-d", 2 * GIB, GIB)}
        assert [gpu for gpu in usable_gpus() if gpu[2]] == [known[index] for index in indices]
