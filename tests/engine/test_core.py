import random
import shutil
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, InvalidRequest, SamplingParams
from engine.types.messages import EngineRequest, Prompt
from tests.engine.driving import LOOPS, cramped, drain, generate, random_prompts


def request(name, ids, salt="", **params):
    return EngineRequest(name, Prompt(tuple(ids)), SamplingParams(**params), salt)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize("seed", range(4))
def test_through_stops_aborts_and_preemption_every_choice_ends_once_and_keeps_its_answer(tiny, llm, seed, loop):
    chooser = random.Random(seed)
    engine = cramped(tiny, tokens=128, device="cpu", max_num_batched_tokens=24, **loop).engine
    requests = [
        request(
            str(i),
            ids,
            n=chooser.randint(1, 3),
            seed=i,
            max_tokens=chooser.randint(1, 60),
            stop_token_ids=chooser.sample(range(300), 6),
            stop=["a", "th"],
            frequency_penalty=chooser.choice([0, 1]),
        )
        for i, ids in enumerate(random_prompts([chooser.randint(1, 60) for _ in range(30)], seed=seed))
    ]
    arriving, aborted, seen = list(requests), set(), defaultdict(list)
    while arriving or engine.has_work:
        if arriving and chooser.random() < 0.3:
            engine.add(arriving.pop())
        if engine.scheduler.running and chooser.random() < 0.02:
            aborted.add(victim := chooser.choice(engine.scheduler.running).request_id)
            engine.abort(victim)
        for delta in engine.step():
            seen[delta.request_id, delta.index].append(delta)

    assert aborted and engine.scheduler.preemptions
    assert engine.scheduler.cache.usage == 0
    for one in requests:
        for calm in generate(llm, [one.prompt.token_ids], one.params)[0].outputs:
            *running, last = deltas = seen[one.id, calm.index]
            tokens, text = [t for delta in deltas for t in delta.token_ids], "".join(delta.text for delta in deltas)
            assert [delta.offset for delta in deltas] == list(range(len(deltas)))
            assert not any(delta.finish_reason for delta in running)
            if last.finish_reason == "abort":
                assert one.id in aborted and tokens == calm.token_ids[: len(tokens)]
            else:
                assert (tokens, text, last.finish_reason) == (calm.token_ids, calm.text, calm.finish_reason)


def test_requests_that_arrive_together_compute_their_common_prefix_once(tiny):
    prefix = random_prompts([400])[0]
    results = generate(LLM(tiny), [[*prefix, own] for own in range(8)], SamplingParams(max_tokens=1))
    assert [result.num_cached_tokens for result in results] == [0] + [384] * 7


def test_cached_blocks_are_shared_only_under_one_salt(llm):
    ids, cached = random_prompts([100], seed=99)[0], []
    for salt in ("alice", "bob", "alice"):
        llm.engine.add(request("r", ids, salt, max_tokens=1))
        cached.append(drain(llm.engine)[-1].cached_tokens)
    assert cached == [0, 0, 96]


def test_an_id_in_use_is_refused_and_aborting_an_unknown_one_does_nothing(llm):
    llm.engine.add(request("r", [5], max_tokens=2, ignore_eos=True))
    with pytest.raises(InvalidRequest, match="in use"):
        llm.engine.add(request("r", [6]))
    llm.engine.abort("another")
    assert [delta.finish_reason for delta in drain(llm.engine)] == [None, "length"]


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_request_whose_numbers_break_fails_alone_and_poisons_no_block(tiny, llm, tmp_path, overlapped):
    folder = shutil.copytree(tiny, tmp_path / "broken")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][318] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    broken = LLM(folder, device="cpu", async_scheduling=overlapped)
    params = SamplingParams(temperature=0, max_tokens=5, logit_bias={318: -100}, logprobs=1, presence_penalty=1)
    expected = generate(llm, [[7, 8]], params)[0].outputs
    bad, neighbour = generate(broken, [[318] * 20, [7, 8]], params)
    assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
    assert neighbour.outputs == expected
    assert [result.outputs for result in generate(broken, [[7, 8]] * 2, params)] == [expected] * 2
