"""Pictures in the running batch: caches, the same answer twice, and the order of encoding."""

from dataclasses import replace
from itertools import groupby

import pytest

from engine import LLM, StructuredOutputsParams
from engine.runner.encoder import MAX_PASSED_OVER, Encoder
from engine.types.messages import EngineRequest, Prompt
from tests.engine.driving import LOOPS, answers, cramped, drain
from tests.engine.vision.asking import ADAPTERS, SCORED, ask, placeholders_in, prompt_of, request, tiles_of
from tests.media import clip, picture
from tests.vision import WITH_QWEN3S_TOWER, WITHOUT_CLIPS, part, user

LONG = replace(SCORED, max_tokens=40)
PREAMBLE = "Look closely, and tell me everything that you can see here. " * 2


def unique(seed, size=(330, 250)):
    return picture(*size, seed=100 + seed)


@pytest.fixture
def slow(folder_of):
    """Each step gives its tower only one piece of work."""
    llm = LLM(folder_of("smolvlm"), device="cpu")
    llm.engine.encoder = Encoder(llm.engine._model.tower, step_flops=1)
    return llm


def ends(deltas):
    return [(delta.request_id, delta.finish_reason) for delta in deltas if delta.finish_reason]


@pytest.mark.parametrize(
    "family", [*ADAPTERS, *(pytest.param(one, marks=pytest.mark.long) for one in WITH_QWEN3S_TOWER)]
)
def test_the_same_answer_alone_in_a_crowd_warm_chunked_preempted_and_on_any_threads(folder_of, family, monkeypatch):
    first, second = (part(unique(seed, (200, 150)), detail="low") for seed in range(2))
    chats = [[user(first, "What?")], [user("Only text")], [user("And", second, "?")], [user(first, "Why?")]]
    chats += [[user(clip(3, fps=2), "Then?")]] * (family not in WITHOUT_CLIPS)
    params = [LONG, LONG, replace(LONG, temperature=1, seed=3, n=2, repetition_penalty=1.5), LONG, LONG][: len(chats)]

    def run(llm):
        return llm.chat(chats, params, use_tqdm=False)

    monkeypatch.setattr("engine.host.machine.usable_cores", lambda: 3)
    alone = run(LLM(folder_of(family), device="cpu", max_num_seqs=1, enable_prefix_caching=False))
    assert not placeholders_in(llm := LLM(folder_of(family), device="cpu"), alone[1].prompt_token_ids)
    assert answers(run(llm)) == answers(run(llm)) == answers(alone)

    monkeypatch.setattr("engine.host.machine.usable_cores", lambda: 1)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)  # which would slow every later test
    tokens = (max(len(result.prompt_token_ids) for result in alone) + 40 + 31) // 32 * 32
    llm = cramped(folder_of(family), tokens=tokens, device="cpu", max_num_batched_tokens=13, **LOOPS["as on a GPU"])
    assert answers(run(llm)) == answers(alone)
    assert llm.engine.scheduler.preemptions > 0


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "minicpm-v-4.5", "mistral3"])
def test_the_prefix_cache_stops_at_another_picture_of_the_same_size(llm_of, family):
    llm, cold = llm_of(family), []
    for seed in range(2):
        llm.engine.reset()
        cold.append(ask(llm, PREAMBLE, unique(seed), PREAMBLE))
    other, again = (ask(llm, PREAMBLE, unique(seed), PREAMBLE) for seed in range(2))
    start = placeholders_in(llm, other.prompt_token_ids)[0]
    assert other.prompt_token_ids == again.prompt_token_ids
    assert other.num_cached_tokens == start // 32 * 32 > 0
    assert again.num_cached_tokens == (len(again.prompt_token_ids) - 1) // 32 * 32
    assert other.outputs == cold[0].outputs != cold[1].outputs == again.outputs


def test_the_caches_tell_options_apart_even_when_the_ids_are_equal(llm_of):
    llm, content = llm_of("smolvlm"), [PREAMBLE, unique(2), PREAMBLE]
    sharp, blurred = (ask(llm, *content, do_image_splitting=False, size={"longest_edge": edge}) for edge in (90, 9))
    assert sharp.prompt_token_ids == blurred.prompt_token_ids and sharp.outputs != blurred.outputs
    assert 0 < blurred.num_cached_tokens <= placeholders_in(llm, blurred.prompt_token_ids)[0]


def test_a_picture_is_encoded_once_for_each_salt(llm_of):
    llm = llm_of("smolvlm")
    encoder, tiles = llm.engine.encoder, len(tiles_of(prompt_of(llm, unique(3))))
    before = encoder.encoded_tiles
    for name, text, salt in [("a", "What?", "one"), ("b", "Why?", "one"), ("c", "What?", "two")]:
        llm.engine.add(request(llm, name, text, unique(3), unique(3), cache_salt=salt))
    drain(llm.engine)
    assert encoder.encoded_tiles - before == 2 * tiles


def test_features_too_large_for_the_cache_still_serve_their_request(folder_of, llm_of, monkeypatch):
    monkeypatch.setattr("engine.runner.encoder.CACHE_BYTES", 100)
    assert ask(LLM(folder_of("smolvlm")), unique(4)).outputs == ask(llm_of("smolvlm"), unique(4)).outputs


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_a_stream_gets_a_token_in_every_step_while_a_picture_is_encoded(folder_of, family):
    llm = LLM(folder_of(family), device="cpu", max_num_batched_tokens=8)
    llm.engine.add(EngineRequest("stream", Prompt((5,)), replace(SCORED, max_tokens=None)))
    llm.engine.add(request(llm, "picture", unique(5, (600, 500))))
    steps = 0
    while llm.engine.encoder.jobs:
        assert [(delta.request_id, len(delta.token_ids)) for delta in llm.engine.step()] == [("stream", 1)]
        steps += 1
    assert steps >= 9


def test_an_abort_in_the_middle_of_a_tile_ends_its_encoding_and_spoils_nothing(slow, llm_of):
    engine = slow.engine
    engine.add(request(slow, "gone", unique(6), params=replace(SCORED, n=2)))
    while engine.encoder.encoded_tiles < 2:
        engine.step()
    engine.step()
    engine.abort("gone")
    assert ends(drain(engine)) == [("gone", "abort")] * 2
    assert engine.encoder.encoded_tiles == 2 and not engine.encoder.jobs
    assert engine.scheduler.cache.usage == 0
    assert ask(slow, unique(6)).outputs == ask(llm_of("smolvlm"), unique(6)).outputs


@pytest.mark.parametrize("ending", ["finish", "abort", "reset"])
def test_nothing_is_kept_for_a_sequence_that_has_ended(llm_of, ending):
    llm = llm_of("smolvlm")
    engine, runner = llm.engine, llm.engine._model.runner
    params = replace(SCORED, max_tokens=5, structured_outputs=StructuredOutputsParams(regex="[ab]{50}"))
    engine.add(request(llm, "one", unique(30), params=params))
    while not engine.step():
        pass

    def kept():
        return [len(held) for held in (runner.embeddings, runner.sampler.matchers)]

    assert kept() == [1, 1]
    {"finish": lambda: drain(engine), "abort": lambda: engine.abort("one"), "reset": engine.reset}[ending]()
    assert kept() == [0, 0]
    drain(engine)


def test_a_second_question_does_not_wait_for_anothers_tile(slow):
    ask(slow, unique(7), "What?")
    slow.engine.add(request(slow, "new", unique(8)))
    slow.engine.step()
    slow.engine.add(request(slow, "second", unique(7), "Why?", low_priority=True))
    slow.engine.step()
    assert list(slow.engine.encoder.jobs) == ["new"]


def test_normal_tiles_go_before_low_priority_ones_after_the_tile_in_progress_and_starve_none(slow, llm_of, monkeypatch):
    engine, tower, pieces = slow.engine, slow.engine._model.tower, []
    requests = [request(slow, "row", unique(9), low_priority=True), *(request(slow, n, unique(ord(n))) for n in "ab")]
    owners = {id(tile): one.id for one in requests for tile in tiles_of(one.prompt)}
    encode = tower.encode

    def watched(tile):
        pieces.append(f"{owners[id(tile)]} begins")
        features = yield from encode(tile)
        pieces.append("ends")
        return features

    monkeypatch.setattr(tower, "encode", watched)
    engine.add(requests[0])
    engine.step()
    for normal in requests[1:]:
        engine.add(normal)
    deltas = drain(engine)
    assert set(pieces[1::2]) == {"ends"}
    turns = [(len(list(run)), low_priority) for low_priority, run in groupby(pieces[::2], "row begins".__eq__)]
    assert turns[:4] == [(1, True), (MAX_PASSED_OVER, False), (1, True), (MAX_PASSED_OVER, False)]
    assert [name for name, _ in ends(deltas)] == ["a", "b", "row"]
    logprobs = [delta.logprobs[0].chosen.logprob for delta in deltas if delta.request_id == "row"]
    assert sum(logprobs) == ask(llm_of("smolvlm"), unique(9)).outputs[0].cumulative_logprob


def test_another_owners_picture_waits_neither_for_a_crowds_slots_nor_for_all_its_tiles(slow):
    engine, long = slow.engine, replace(SCORED, n=128, max_tokens=200, ignore_eos=True)
    engine.add(replace(request(slow, "running", unique(20), params=long), owner="crowd"))
    while not engine.scheduler.waiting:
        engine.step()
    for number in range(21, 25):
        engine.add(replace(request(slow, f"later {number}", unique(number)), owner="crowd"))
    engine.add(replace(request(slow, "other", unique(25)), owner="other"))
    ended = []
    while not ended:
        ended = ends(engine.step())
    assert [name for name, _ in ended] == ["other"] and len(engine.encoder.jobs) == 4
    engine.reset()
