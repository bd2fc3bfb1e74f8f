"""The statistics of a real engine's steps."""

from engine import Engine, EngineConfig, SamplingParams
from engine.types import EngineRequest, Prompt
from tests.checkpoints import make_checkpoint
from workers.ipc.step_meter import StepMeter


def test_steps_gaps_and_the_wait_for_a_slot_are_measured(tmp_path):
    """Each step takes one second here, and the second request waits for the first one's four."""
    meter = StepMeter(core := Engine(EngineConfig(model=str(make_checkpoint(tmp_path)), max_num_seqs=1)))
    for name in ("first", "second"):
        core.add(EngineRequest(name, Prompt((5, 6, 7)), SamplingParams(max_tokens=4, ignore_eos=True)))
    second = 0
    while core.has_work:
        meter.note(core.step(), second, second := second + 1)
    stats = meter.report([]).stats
    assert (stats.step_tokens, stats.scheduled) == ([3, 1, 1, 1] * 2, {"first": 0, "second": 4})
    assert (stats.token_gaps, stats.preemptions) == ([(1, 1)] * 6, 0)
    assert not meter.report([]).stats.step_tokens and not meter._token_at
