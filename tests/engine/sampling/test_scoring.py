import pytest
import torch

from engine import LLM, InvalidRequest, SamplingParams
from engine.sampling.scores import score
from engine.types.messages import EngineRequest, Prompt
from tests.engine.driving import LOOPS, cramped, drain, generate, load_reference, random_prompts

SCORED = SamplingParams(prompt_logprobs=3, max_tokens=40, temperature=0, ignore_eos=True)


def test_a_prompts_logprobs_are_transformers_with_a_warm_cache_too(tiny):
    llm, prompts = LLM(tiny, max_num_batched_tokens=50, max_num_seqs=4), random_prompts([1, 2, 33, 150])
    generate(llm, prompts, SamplingParams(max_tokens=1))
    for prompt, result in zip(prompts, generate(llm, prompts, SCORED), strict=True):
        with torch.no_grad():
            expected = load_reference(tiny)(torch.tensor([prompt])).logits[0].log_softmax(-1)
        assert len(result.prompt_logprobs) == len(prompt) and result.prompt_logprobs[0] is None
        for token, row, reported in zip(prompt[1:], expected, result.prompt_logprobs[1:], strict=False):
            assert reported.keys() == {token, *row.topk(3).indices.tolist()}
            assert reported[token].rank == (row > row[token]).sum() + 1
            assert all(abs(row[other] - entry.logprob) < 1e-4 for other, entry in reported.items())


@pytest.mark.parametrize("loop", LOOPS)
def test_they_are_the_same_in_a_crowd_under_preemption(tiny, llm, loop):
    prompts = random_prompts([60, 62, 90, 31, 64, 100])
    alone = [generate(llm, [prompt], SCORED)[0] for prompt in prompts]
    crowded = cramped(tiny, tokens=192, max_num_batched_tokens=7, **LOOPS[loop])
    together = generate(crowded, prompts, SCORED)
    assert [(r.prompt_logprobs, r.outputs) for r in together] == [(r.prompt_logprobs, r.outputs) for r in alone]
    assert crowded.engine.scheduler.preemptions


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
@pytest.mark.parametrize("count", [21, -1])
def test_more_top_logprobs_than_the_model_allows_are_refused(llm, field, count):
    with pytest.raises(InvalidRequest, match="max_logprobs is 20") as raised:
        generate(llm, [[1, 2]], SamplingParams(**{field: count}))
    assert raised.value.param == field


def test_max_logprobs_allows_up_to_the_whole_vocabulary_whatever_the_neighbours_ask(tiny):
    llm, (prompt,), counts = LLM(tiny, max_logprobs=-1), random_prompts([9]), [3, -1, None, 50]
    params = [SamplingParams(logprobs=count, prompt_logprobs=count, max_tokens=2, temperature=0) for count in counts]
    together = generate(llm, [prompt] * len(counts), params)
    with torch.no_grad():
        expected = load_reference(tiny)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    for count, own, result in zip(counts, params, together, strict=True):
        (alone,) = generate(llm, [prompt], own)
        assert (result.prompt_logprobs, result.outputs) == (alone.prompt_logprobs, alone.outputs)
        if count:
            reported = [*result.prompt_logprobs[1:], result.outputs[0].logprobs[0]]
            for token, row, listed in zip([*prompt[1:], int(expected[-1].argmax())], expected, reported, strict=True):
                assert listed.keys() == {token, *row.topk(len(row) if count < 0 else count).indices.tolist()}
                assert all(abs(row[other] - entry.logprob) < 1e-4 for other, entry in listed.items())


def test_every_fresh_choice_gets_them_and_only_one_computes_them(llm):
    params = SamplingParams(n=3, prompt_logprobs=0, max_tokens=2, ignore_eos=True)
    llm.engine.add(EngineRequest("r", Prompt(tuple(random_prompts([70], seed=5)[0])), params, resume=((7,), (), ())))
    deltas = drain(llm.engine)
    assert sorted((d.index, d.offset, len(d.prompt_logprobs)) for d in deltas if d.prompt_logprobs) == [
        (1, 0, 70),
        (2, 0, 70),
    ]
    assert {delta.cached_tokens for delta in deltas if delta.index == 2} == {64}


def test_with_no_tokens_asked_for_a_prompt_may_fill_the_context(llm):
    full = random_prompts([llm.engine.info.max_model_len])
    (result,) = generate(llm, full, SamplingParams(max_tokens=0, prompt_logprobs=0))
    (output,) = result.outputs
    assert (output.token_ids, output.text, output.finish_reason) == ([], "", "length")
    assert len(result.prompt_logprobs) == len(full[0])
    with pytest.raises(InvalidRequest, match="maximum context"):
        generate(llm, [[*full[0], 5]], SamplingParams(max_tokens=0))


def test_an_impossible_token_has_a_finite_logprob():
    chosen, _, _, top = score(torch.tensor([[-0.5, -torch.inf]]), torch.tensor([1]))
    assert (chosen.tolist(), top.tolist()) == ([-9999], [[-0.5, -9999]])
