"""Replicas are planned as their workers plan them, from configs alone, on pretended GPUs and RAM."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from engine import InvalidConfig, LoadError
from engine.bench.gpu.plan import LLAMA_8B, QWEN3_SMALLEST, shape
from engine.host import machine
from engine.loader.estimate import ResolvedModel
from engine.loader.sizing import GIB, DeviceMemory
from inference_site.registry.models import Replica, ServedModel
from tests.inference_site.conftest import INFO
from tests.workers.nvidia import H100, UNUSABLE, needs_torch_with_cuda, pretend_gpus
from workers.devices import node_report
from workers.devices.gpus import GpuInfo, usable_gpus
from workers.replica import placement

pytestmark = pytest.mark.django_db

SHAPES = {
    "tiny": shape("llama", 30, 576, 9, 3, 64, 1536, 49152) | {"max_position_embeddings": 8192},
    "small": QWEN3_SMALLEST | {"max_position_embeddings": 40960},
    "large": LLAMA_8B | {"max_position_embeddings": 131072},
}


class Node:
    """Begins replicas and plans them. It also stands for their workers' database thread."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._monkeypatch = folder, monkeypatch
        self.available = 100 * GIB
        monkeypatch.setattr(machine, "total_memory", lambda: 100 * GIB)
        monkeypatch.setattr(machine, "available_memory", lambda: self.available)
        monkeypatch.setattr(machine, "childrens_memory", lambda pid: 0)
        monkeypatch.setattr("engine.host.driver.CONTROL_DEVICE", folder / "absent")
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def has_gpus(self, *free, total=80):
        pretend_gpus(self._folder, *(f"{i}, GPU-{i}, 9.0, {total * 1024}, {n * 1024}" for i, n in enumerate(free)))

    def begin(self, kind, name=None, node="here", **settings):
        (folder := self._folder / kind).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(SHAPES[kind]))
        model, _ = ServedModel.objects.get_or_create(name=name or kind, source=str(folder), defaults=settings)
        return Replica.begin(model, node)

    def run(self, function, *args):
        return function(*args)

    def start(self, *given, **settings):
        return self.start_together(self.begin(*given, **settings))[0]

    def start_together(self, *replicas):
        """Each is planned while the one before it waits for the others' claims."""
        if not replicas:
            return []
        later = []

        def meanwhile(seconds):
            later.extend(self.start_together(*replicas[1:]))

        self._monkeypatch.setattr(placement, "time", SimpleNamespace(monotonic=time.monotonic, sleep=meanwhile))
        replica, load = replicas[0], placement.plan(replicas[0], self)
        replica.refresh_from_db()
        assert (load.gpu or "", load.config.memory_bytes) == (replica.gpu, replica.gpu_bytes or replica.ram_bytes)
        total = 80 * GIB
        if load.gpu:
            total = usable_gpus()[0].total_bytes
        memory = DeviceMemory(total_bytes=total, free_bytes=total, is_gpu=load.config.device == "cuda")
        needs = ResolvedModel.of(load.config).estimate(memory)
        replica.context, replica.gib = needs.fit(load.config.memory_bytes).context, load.config.memory_bytes / GIB
        return [replica, *later]


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


def test_cpu_models_do_not_count_each_others_untouched_caches_as_free(node):
    node.available = 16 * GIB
    (first := node.start("small", "a")).become_ready(INFO)
    second = node.start("small", "b")
    assert first.context == 40960 > second.context and first.gib + second.gib <= 16
    with pytest.raises(LoadError, match=r"doesn't fit in this node's memory.*Other replicas hold"):
        node.start("small", "c")
    assert node_report.memories("here")[0].free_bytes == 16 * GIB - first.ram_bytes - second.ram_bytes


def test_memory_that_a_replica_has_filled_counts_once(node, monkeypatch):
    node.available = 23 * GIB
    node.start("small", "a").become_ready(INFO)
    node.available -= 9 * GIB
    monkeypatch.setattr(machine, "childrens_memory", lambda pid: 9 * GIB * (pid == os.getpid()))
    assert node.start("small", "b").context == 40960


def test_what_a_workers_engine_has_taken_is_read_from_the_system():
    script = "kept = bytearray(b'x') * 2**27; print(flush=True); input()"
    with subprocess.Popen(["sh", "-c", '"$0" -c "$1"; :', sys.executable, script], stdin=-1, stdout=-1) as worker:
        worker.stdout.readline()
        taken = machine.childrens_memory(worker.pid)
        worker.communicate(b"\n")
    assert 2**27 < taken < 2**28 and machine.childrens_memory(worker.pid) == 0


def test_a_shortened_model_leaves_room_for_a_small_one_within_the_nodes_limit(node, settings):
    settings.NODE_MEMORY_BYTES = 10**10
    first, later = node.start("small"), node.start("tiny")
    assert 20_000 < first.context < 40960 and later.context == 8192
    assert first.ram_bytes + later.ram_bytes <= 10**10


def test_replicas_that_start_together_divide_the_memory(node, settings):
    settings.NODE_MEMORY_BYTES = 16 * GIB
    one, two, tiny = node.start_together(*map(node.begin, ["small", "small", "tiny"]))
    assert one.context == two.context > 10_000 and tiny.context == 8192
    assert one.gib + two.gib + tiny.gib <= 16


def test_a_restarted_replica_has_its_old_context_until_an_operator_saves_the_model(node):
    node.available = 10 * GIB
    first = node.start("small")
    node.start("tiny")
    for node.available in (10 * GIB, 50 * GIB):
        Replica.objects.filter(model=first.model).end("The engine was killed.")
        assert node.start("small").context == first.context < 40960
    first.model.restart()
    Replica.objects.filter(model=first.model).end()
    last = node.start("small")
    assert last.context == 40960
    last.end("The engine was killed.")
    node.available = last.ram_bytes + Replica.objects.live().get().ram_bytes - 2**20
    assert node.start("small").context == 40960 - 256


@pytest.mark.parametrize("setting", [{"max_model_len": 40960}, {"kv_cache_memory_bytes": 9 * GIB}])
def test_a_setting_that_cannot_fit_is_refused_by_name_and_reserves_nothing(node, setting):
    node.available = 8 * GIB
    with pytest.raises(LoadError, match=rf"RAM has 8\.0 GiB left.*Set {min(setting)} to \d+ or less"):
        node.start("small", **setting)
    assert Replica.objects.get().ram_bytes == 0


def test_a_machine_with_no_driver_uses_the_cpu_without_a_word(node, caplog):
    assert node.start("tiny").ram_bytes and not caplog.text and usable_gpus() == []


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
        small, large = node.start_together(node.begin("small"), node.begin("large"))
        assert min(small.context, large.context) >= 4096 and small.gib + large.gib <= 23

    def test_replicas_of_one_model_go_one_to_a_gpu_before_they_share(self, node):
        node.has_gpus(20, 80, 40)
        assert [node.start("small").gpu for _ in range(4)] == ["GPU-1", "GPU-2", "GPU-0", "GPU-1"]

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

    def test_a_loaded_replica_counts_once_and_an_ended_one_or_another_nodes_not_at_all(self, node):
        node.has_gpus(80)
        node.start("large", "far", node="elsewhere")
        (first := node.start("large")).become_ready(INFO)
        node.has_gpus(8)
        assert node.start("small").gib == 8
        first.end()
        node.has_gpus(80)
        assert node.start("large", "c").gib == 72

    @pytest.mark.parametrize("cause", UNUSABLE)
    def test_a_driver_that_cannot_be_used_gives_reserved_ram_and_one_line(self, node, tmp_path, caplog, cause):
        UNUSABLE[cause](tmp_path)
        load = placement.plan(node.begin("tiny"), node)
        assert (load.config.device, load.gpu) == ("cpu", None) and Replica.objects.get().ram_bytes
        [line] = caplog.messages
        assert line.startswith("tiny runs on the CPU, because") and cause in line
        with pytest.raises(InvalidConfig, match=cause):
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
        config = placement.plan(node.begin("tiny"), node).config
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
        known = {0: GpuInfo(0, "GPU-aaa", 81559 * 2**20, 80000 * 2**20), 3: GpuInfo(3, "GPU-d", 2 * GIB, GIB)}
        assert usable_gpus() == [known[index] for index in indices]
