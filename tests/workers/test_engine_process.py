import pytest

from engine.messages import Delta
from workers.engine_process import Outbox


def reports_of(tokens, step_seconds):
    reports = []
    outbox = Outbox(reports.append)
    for offset in range(tokens):
        reason = "length" if offset == tokens - 1 else None
        outbox.add([Delta("r", 0, offset, (5,), "a", finish_reason=reason)], step_seconds)
    outbox.flush()
    return [[delta.offset for delta in report.deltas] for report in reports]


@pytest.mark.parametrize(
    ("step_seconds", "expected"),
    [(0.015, [[0], [1, 2, 3], [4, 5]]), (0.03, [[0], [1], [2], [3], [4], [5]]), (0.001, [[0], [1, 2, 3, 4, 5]])],
)
def test_quick_steps_share_a_report_and_slow_ones_do_not(step_seconds, expected):
    assert reports_of(6, step_seconds) == expected


def test_a_slow_step_with_no_tokens_is_still_a_sign_of_life():
    reports = []
    Outbox(reports.append).add([], 1.0)
    assert [report.deltas for report in reports] == [[]]
