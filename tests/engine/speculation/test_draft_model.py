"""A draft model in the running engine. Steps take the times that a test gives them, so the policy is repeatable."""

import random
from dataclasses import replace

import pytest
import torch

from engine import LLM, SamplingParams
from engine.kernels.interface import BLOCK_SIZE
from engine.speculation import draft_model, speculator
from engine.speculation.policy import STALE_STEPS
from engine.types.messages import EngineRequest, Prompt
from tests.engine.driving import (
    PADDED,
    answers,
    drain,
    generate,
    least_cache_bytes,
    load_reference,
    random_prompts,
    worst_logprob_error,
)
from tests.engine.speculation.test_ngram import GREEDY, KINDS
from tests.media import picture
from tests.vision import FIXTURES, make_vision_checkpoint, part, user

SEEDED = replace(GREEDY, temperature=0.8, top_p=0.9, seed=5)
EVERY_KIND = [*KINDS, replace(SEEDED, n=2, presence_penalty=1, bad_words=["one two"], logprob_token_ids=[5, 6])]


class Clock:
    """Passes only while a model runs. It keeps the draft model's steps, each as the rows of its chunks."""

    def __init__(self):
        self.now, self.draft_steps = 0.0, []
        self.target_seconds, self.draft_seconds = lambda rows: 1, 0.05

    def perf_counter(self):
        return self.now

    def watch(self, llm):
        model = llm.engine._model
        run_target, run_draft = model.runner.run, model.draft.run

        def target(chunks):
            self.now += self.target_seconds(sum(chunk.rows for chunk in chunks))
            run_target(chunks)

        def draft(chunks):
            self.now += self.draft_seconds
            self.draft_steps.append([chunk.rows for chunk in chunks])
            run_draft(chunks)

        model.runner.run, model.draft.run = target, draft
        return llm

    @property
    def draft_rows(self):
        return sum(map(sum, self.draft_steps))


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(speculator, "time", clock := Clock())
    monkeypatch.setattr(draft_model, "time", clock)
    return clock


@pytest.fixture
def drafted_by(clock, tiny):
    def load(draft, target=tiny, own=None, **settings):
        config = {"model": draft, "num_speculative_tokens": 4, **(own or {})}
        return clock.watch(LLM(target, speculative_config=config, **settings))

    return load


def counts(llm):
    return llm.engine.speculator.accepted, llm.engine.speculator.drafted


def add(llm, name, prompt=(5,), params=GREEDY, **fields):
    llm.engine.add(EngineRequest(str(name), Prompt(tuple(prompt)), params, **fields))


@pytest.mark.parametrize(
    "settings",
    [PADDED, pytest.param({"max_num_batched_tokens": 7}, marks=pytest.mark.long)],
    ids=["padded", "small steps"],
)
def test_it_changes_no_output_alone_warm_or_under_preemption(llm, altered, drafted_by, settings):
    prompts, draft = random_prompts([30, 5, 100, 31, 17, 64]), altered()
    size = 2 * least_cache_bytes(llm.engine._model.runner, 192)
    crowded = drafted_by(draft, max_model_len=192, kv_cache_memory_bytes=size, **settings)
    assert crowded.engine.info.kv_cache_tokens == 192
    expected = answers(generate(llm, prompts, EVERY_KIND))
    assert answers(generate(crowded, prompts, EVERY_KIND)) == expected
    assert answers([generate(crowded, [p], kind)[0] for p, kind in zip(prompts, EVERY_KIND, strict=True)]) == expected
    accepted, drafted = counts(crowded)
    assert crowded.engine.scheduler.preemptions and 200 < accepted < drafted


@pytest.mark.parametrize("params", [GREEDY, *EVERY_KIND[1:3], EVERY_KIND[-1]], ids=range(4))
def test_a_model_that_drafts_for_itself_is_always_right_since_it_draws_as_the_target_does(tiny, drafted_by, params):
    llm = drafted_by(tiny)
    for _ in range(2):  # the second time from its prefix cache
        generate(llm, random_prompts([100]), params)
    accepted, drafted = counts(llm)
    assert accepted == drafted > 90


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_requests_that_come_stop_and_are_aborted_get_their_answers_and_leave_no_blocks(llm, altered, drafted_by, seed):
    chooser, drafting = random.Random(seed), drafted_by(altered())
    free = replace(SEEDED, ignore_eos=False, logit_bias=dict.fromkeys(range(35, 90), 6) | {2: 4})
    kinds = [replace(free, seed=i, stop=[chooser.choice("ABCD")], stop_token_ids=[50]) for i in range(24)]
    shared, tokens = random_prompts([70])[0], {}
    prompts = [shared[: chooser.randint(1, 70)] for _ in kinds]
    waiting, aborted = list(range(24)), set()
    while waiting or drafting.engine.has_work:
        if waiting and chooser.random() < 0.2:
            add(drafting, number := waiting.pop(), prompts[number], kinds[number])
        if tokens and chooser.random() < 0.1:
            drafting.engine.abort(str(chooser.choice(list(tokens)[-3:])))
        for delta in drafting.engine.step():
            tokens.setdefault(int(delta.request_id), []).extend(delta.token_ids)
            aborted |= {int(delta.request_id)} if delta.finish_reason == "abort" else set()
    for number, (whole,) in enumerate(answers(generate(llm, prompts, kinds))):
        assert tokens[number] == whole.token_ids[: len(tokens[number]) if number in aborted else None]
    generate(drafting, [[5]], replace(GREEDY, max_tokens=1))
    (pool,) = drafting.engine.speculator._proposer._cache.pools
    assert aborted and counts(drafting)[0] > 20 and pool.available == pool.count


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_either_vocabulary_may_be_padded(tiny, altered, drafted_by, padded):
    target, draft = (altered(padding=40), tiny)[:: 1 if padded == "target" else -1]
    plain, drafting = LLM(target), drafted_by(draft, target)
    last = plain.engine.info.vocab_size - 1
    prompts, kinds = [[5], [last]], [GREEDY, replace(SEEDED, logit_bias={last: 4}, repetition_penalty=1.1)]
    assert answers(generate(drafting, prompts, kinds)) == answers(generate(plain, prompts, kinds))
    assert counts(drafting)[0] > 20


def test_a_shorter_context_stops_the_drafting(llm, altered, drafted_by, clock):
    for draft, own in ((altered(0, max_position_embeddings=40), {}), (altered(0), {"max_model_len": 40})):
        drafting, prompts = drafted_by(draft, own=own), random_prompts([10, 60])
        clock.draft_steps.clear()
        assert answers(generate(drafting, prompts, GREEDY)) == answers(generate(llm, prompts, GREEDY))
        assert 15 < counts(drafting)[0] < 30 and clock.draft_rows < 40


def test_a_text_model_drafts_for_a_prompt_with_pictures_without_reading_them(tmp_path, tiny, drafted_by, clock):
    folder = make_vision_checkpoint(tmp_path, "qwen3_vl")
    chat, params = [user("What is", part(picture(640, 480)), "this?")], replace(SEEDED, logit_bias={7: 14, 8: 12})
    llm = drafted_by(tiny, folder)
    plain, drafted = (one.chat(chat, params, use_tqdm=False) for one in (LLM(folder), llm))
    assert answers(drafted) == answers(plain) and counts(llm)[0] > 20
    assert clock.draft_rows < len(plain[0].prompt_token_ids)


def test_a_full_batch_costs_nothing_and_the_last_sequence_catches_up_in_short_steps(tiny, drafted_by, clock):
    llm = drafted_by(tiny)
    for number, prompt in enumerate(random_prompts([20] * 11)):
        add(llm, number, prompt, replace(GREEDY, max_tokens=20))
    add(llm, "long", random_prompts([200])[0], replace(GREEDY, max_tokens=100))
    while len(llm.engine._unfinished) == 12:
        llm.engine.step()
    assert not clock.draft_steps
    while llm.engine.has_work:
        before = clock.draft_rows
        llm.engine.step()
        assert clock.draft_rows - before <= 64 + 12
    assert counts(llm)[0] > 50


def test_it_reads_a_prompt_once_for_each_salt_and_not_at_all_for_a_short_answer(tiny, drafted_by, clock):
    llm, (prompt,) = drafted_by(tiny), random_prompts([10 * BLOCK_SIZE])

    def prompts_read(params=GREEDY, **fields):
        clock.draft_steps.clear()
        add(llm, "", prompt, params, **fields)
        drain(llm.engine)
        return clock.draft_rows // len(prompt)

    prompts_read(replace(GREEDY, max_tokens=10))
    assert not clock.draft_steps
    assert [prompts_read(replace(GREEDY, n=2)), prompts_read(), prompts_read(cache_salt="another")] == [1, 0, 1]


def test_it_drafts_as_much_as_pays(tiny, altered, drafted_by, clock):
    def speedup(llm):
        began = clock.now
        add(llm, "", params=replace(GREEDY, max_tokens=300))
        drain(llm.engine)
        return 300 * clock.target_seconds(1) / (clock.now - began)

    assert speedup(drafted_by(tiny)) > 3.3
    assert speedup(drafted_by(altered(noise=10))) > 0.95  # nearly always wrong
    clock.target_seconds = lambda rows: rows  # as when arithmetic is the limit
    assert speedup(drafted_by(altered())) > 0.9
    clock.target_seconds, clock.draft_seconds = lambda rows: 1, 2
    llm = drafted_by(tiny)
    assert speedup(llm) > 0.9
    clock.draft_seconds = 0.05
    add(llm, "", params=replace(GREEDY, max_tokens=STALE_STEPS))
    drain(llm.engine)
    assert speedup(llm) > 3.3
    clock.target_seconds = lambda rows: 5 * rows  # for a while, as beside a busy neighbour
    speedup(llm)
    clock.target_seconds = lambda rows: 1
    assert speedup(llm) > 3.3


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_a_gguf_file_drafts_for_the_checkpoint_that_it_was_made_from(drafted_by, family):
    folder = FIXTURES / "gguf" / family
    drafting = drafted_by(min(folder.glob("*.gguf")), folder)
    assert answers(generate(drafting, [[5]], GREEDY)) == answers(generate(LLM(folder), [[5]], GREEDY))
    assert counts(drafting)[0] > 10


@pytest.mark.long
@pytest.mark.triton
def test_it_drafts_through_the_gpus_kernels_in_the_interpreter(tiny, altered, drafted_by, monkeypatch):
    from tests.engine.kernels.test_triton import interpreted  # Triton is installed only on Linux

    monkeypatch.setattr("engine.loader.startup.open_device", interpreted(torch.float32))
    llm = drafted_by(altered(0, padding=8), kv_cache_memory_bytes=2**20, **PADDED)
    results = generate(llm, random_prompts([9, 3]), replace(SEEDED, max_tokens=12))
    assert worst_logprob_error(load_reference(tiny), results) < 1e-4 and counts(llm)[0] > 8


def test_a_quantized_draft_and_random_weights_load(llm, tiny, drafted_by):
    drafting = drafted_by(tiny, own={"quantization": "int8"})
    assert answers(generate(drafting, [[5]], GREEDY)) == answers(generate(llm, [[5]], GREEDY))
    assert counts(drafting)[0] > 30
    generate(drafting := drafted_by(tiny, load_format="dummy"), [[5]], SamplingParams(max_tokens=20, ignore_eos=True))
    assert counts(drafting)[1]
