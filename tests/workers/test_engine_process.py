"""The engine process's reports: when steps share one, and what a crash sends."""

from multiprocessing import Pipe
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from engine import EngineConfig
from engine.types.messages import Delta
from tests.inference_site.conftest import INFO
from workers.ipc.engine_process import EngineLoop, ReportBuffer
from workers.ipc.messages import Crashed, Load, Loaded, Report


def reports_of(tokens, step_seconds):
    reports = []
    buffer = ReportBuffer(reports.append)
    for offset in range(tokens):
        reason = "length" if offset == tokens - 1 else None
        buffer.add([Delta("r", 0, offset, (5,), "a", finish_reason=reason)], step_seconds)
    buffer.flush()
    return [[delta.offset for delta in report.deltas] for report in reports]


@pytest.mark.parametrize(
    ("step_seconds", "expected"),
    [(0.03, [[0], [1, 2, 3], [4, 5]]), (0.06, [[0], [1], [2], [3], [4], [5]]), (0.001, [[0], [1, 2, 3, 4, 5]])],
)
def test_quick_steps_share_a_report_and_slow_ones_do_not(step_seconds, expected):
    assert reports_of(6, step_seconds) == expected


def test_a_slow_step_with_no_tokens_is_still_a_sign_of_life():
    reports = []
    ReportBuffer(reports.append).add([], 1.0)
    assert [report.deltas for report in reports] == [[]]


def test_a_fault_in_a_step_is_reported_and_ends_the_engine(monkeypatch):
    def step():
        raise RuntimeError("CUDA error: an illegal memory access")

    monkeypatch.setattr("gc.freeze", lambda: None)
    core = SimpleNamespace(info=INFO, has_work=True, step=step, grammars=SimpleNamespace(prepare=lambda: None))
    monkeypatch.setattr(EngineLoop, "_load", lambda *_: core)
    ours, theirs = Pipe()
    ours.send_bytes(msgpack.encode(Load(EngineConfig(model="m"))))
    with pytest.raises(RuntimeError):
        EngineLoop(theirs).run()
    reports = [msgpack.decode(ours.recv_bytes(), type=Report) for _ in range(2)]
    assert reports == [Loaded(INFO), Crashed("RuntimeError: CUDA error: an illegal memory access")]
