"""The statistics of a real engine's steps."""

from engine import Engine, EngineConfig, SamplingParams
from engine.types import EngineRequest, Prompt
from inference_site.usage.stats import TrafficStats
from tests.checkpoints import make_checkpoint
from workers.ipc.step_meter import StepMeter
from workers.replica.load_meter import step_statistics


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


def test_draft_tokens_are_counted_once_each(tmp_path):
    speculation = {"method": "ngram", "prompt_lookup_min": 1}
    core = Engine(EngineConfig(model=str(make_checkpoint(tmp_path)), speculative_config=speculation))
    meter, total = StepMeter(core), TrafficStats()
    core.add(EngineRequest("", Prompt((5,)), SamplingParams(seed=3, max_tokens=40, logit_bias={7: 14, 8: 13})))
    while core.has_work:
        meter.note(core.step(), 0, 1)
        total.add(step_statistics(meter.report([])))
    assert total.details.draft_tokens == core.speculator.drafted > core.speculator.accepted
    assert total.details.accepted_draft_tokens == core.speculator.accepted > 0
