"""The GPU's start-up arithmetic, on a pretended card whose tensors are really on the CPU."""

import re
import weakref
from types import SimpleNamespace

import pytest
import torch

from engine import LLM, EngineConfig, InvalidConfig, LoadError, SamplingParams
from engine.kernels.reference import ReferenceKernels
from engine.loader.memory.sizing import GIB, DeviceMemory
from engine.loader.preflight import preflight
from engine.models.vision.families.glm import GlmTower
from engine.multimodal.processor import TileShape
from engine.runner.profile_run import encode_beside_a_step
from engine.runner.runner import Runner
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.driving import generate
from tests.engine.loader.test_cache_sizes import allocated_bytes
from tests.engine.models.families import FAMILIES
from tests.engine.transformers_backend.architectures import QWEN3_NEXT
from tests.media import picture
from tests.vision import FIXTURES, REMOTE, make_vision_checkpoint, part, user

MIB = 2**20
STEP_BYTES = 100 * MIB


@pytest.fixture
def card(monkeypatch):
    """Its memory in use rises when a step has run."""
    card = SimpleNamespace(major=8, total_memory=2 * GIB, free=2 * GIB, reserved=0, steps=[], step_bytes=STEP_BYTES)
    launch = Runner.launch

    def measured_launch(runner, chunks):
        card.steps.append((sum(chunk.end - chunk.start for chunk in chunks), len(chunks)))
        card.reserved = card.step_bytes
        return launch(runner, chunks)

    cuda = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_device_capability=lambda: (card.major, 0),
        get_device_properties=lambda device: card,
        empty_cache=lambda: None,
        memory_reserved=lambda: card.reserved,
        mem_get_info=lambda: (card.free - card.reserved, card.total_memory),
    )
    dtypes = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float8_e4m3fn", "dtype")}
    pretended = SimpleNamespace(cuda=cuda, device=lambda *_: torch.device("cpu"), **dtypes)
    monkeypatch.setattr("engine.loader.gpu.gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr("engine.loader.gpu.torch", pretended)
    monkeypatch.setattr("engine.loader.device.torch", pretended)
    monkeypatch.setattr("engine.host.driver.has_tool", lambda: False)
    monkeypatch.setattr(Runner, "launch", measured_launch)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # beside other tests, its threads would mostly wait for each other
    yield card
    torch.set_num_threads(threads)


def start(tiny, **settings):
    return LLM(tiny, kernels="reference", max_num_seqs=7, max_num_batched_tokens=100, **settings)


def cache_bytes(llm):
    """What the KV cache has really been allocated."""
    layers = llm.engine._model.runner._cache
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


@pytest.mark.parametrize(
    ("share", "step_mib", "cache_mib", "tokens"),
    [(0.75, 100, 412, 1_687_552), (0.75, 250, 262, 1_073_152), (0.875, 100, 668, 2_736_128)],
)
def test_the_cache_takes_what_the_share_leaves_after_a_worst_case_step(tiny, card, share, step_mib, cache_mib, tokens):
    """Of a 2 GiB card, 1 GiB of any share is left to CUDA's context, the graphs and kernels that load later."""
    card.step_bytes = step_mib * MIB
    llm = start(tiny, gpu_memory_utilization=share)
    assert card.steps[0] == (100, 7)
    assert (cache_bytes(llm), llm.engine.info.kv_cache_tokens) == (cache_mib * MIB, tokens)
    assert isinstance(kernels := llm.engine._model.runner.kernels, ReferenceKernels)
    assert kernels.dtype == torch.bfloat16
    assert generate(llm, "one", SamplingParams(ignore_eos=True))[0].outputs[0].finish_reason == "length"


def test_a_draft_model_shares_the_cache_and_is_warmed_up_too(tiny, card):
    llm = start(tiny, gpu_memory_utilization=0.75, speculative_config={"model": tiny})
    model = llm.engine._model
    assert cache_bytes(llm) == 412 * MIB // 2 and model.draft.cache_size == model.runner.cache_size
    assert card.steps[-1] == (1024, 64)
    assert generate(llm, "one", SamplingParams(ignore_eos=True))[0].outputs[0].finish_reason == "length"
    assert llm.engine.speculator.accepted


def test_the_cache_takes_no_memory_that_others_hold(tiny, card):
    card.step_bytes, card.free = 300 * MIB, 813 * MIB  # of which 512 stay free for the graphs
    llm = start(tiny)
    assert (cache_bytes(llm), llm.engine.info.kv_cache_tokens) == (MIB, 4096)


def test_a_step_that_takes_more_than_was_estimated_shortens_only_a_default_context(tmp_path, card):
    folder = make_checkpoint(tmp_path, max_position_embeddings=8192)
    card.step_bytes, card.free = 300 * MIB, 812 * MIB + 524_800  # which leaves the cache 2,050 tokens
    info = start(folder).engine.info
    assert info.max_model_len == info.kv_cache_tokens == 2048
    assert "2048 tokens instead of 8192" in info.shortened
    card.reserved = 0
    with pytest.raises(LoadError, match=re.escape("Set max_model_len to 2048 or less")):
        start(folder, max_model_len=4096)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpu_memory_utilization": 0.1}, r"0\.2 GiB is available.*raise gpu_memory_utilization"),
        ({"max_model_len": 2**22}, r"Set max_model_len to \d+ or less"),
        ({"kv_cache_memory_bytes": GIB, "max_model_len": 64}, r"Set kv_cache_memory_bytes to \d+ or less"),
    ],
)
def test_a_setting_that_cannot_fit_the_card_is_refused_before_the_weights_are_needed(tmp_path, card, settings, words):
    (make_checkpoint(tmp_path, max_position_embeddings=2**22) / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=words):
        start(tmp_path, **settings)


def test_starting_never_holds_more_recurrent_states_than_were_measured_and_leaves_none(tmp_path, card, monkeypatch):
    states, held, launch = [], [], Runner.launch

    def counted(runner, chunks):
        samples = launch(runner, chunks)
        states.extend(weakref.ref(runner._model.states.by_sequence[chunk.sequence]) for chunk in chunks)
        held.append(sum(state() is not None for state in states))
        return samples

    monkeypatch.setattr(Runner, "launch", counted)
    llm = start(make_checkpoint(tmp_path, "qwen3_next", **QWEN3_NEXT), dtype="float32")
    assert max(held) == held[0] == llm.engine.info.max_num_seqs
    assert all(state() is None for state in states)


def test_a_card_that_is_too_old_is_passed_over_unless_it_was_asked_for(tiny, card, caplog):
    card.major = 7
    assert start(tiny).engine._model.runner.kernels.dtype == torch.float32
    assert "runs on the CPU" in caplog.text
    with pytest.raises(InvalidConfig, match="older than Ampere"):
        start(tiny, device="cuda")


def test_asking_for_a_gpu_that_is_not_there_is_refused(tiny):
    with pytest.raises(InvalidConfig, match="no usable NVIDIA GPU"):
        LLM(tiny, device="cuda")


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """A picture is up to 400 tokens, and two frames of a clip up to 600."""
    return make_vision_checkpoint(tmp_path_factory.mktemp("glm"), "glm4v")


@pytest.fixture
def tiles(card, monkeypatch):
    """The tokens of each tile that is encoded, which takes a KiB of the card for each."""
    tiles, encode, launch = [], GlmTower.encode, Runner.launch

    def noted(tower, tile):
        tiles.append(tile.frames[0].width * tile.frames[0].height // 28**2)
        return encode(tower, tile)

    def beside_the_tile(runner, chunks):
        samples = launch(runner, chunks)
        card.reserved += 1024 * tiles[0] if runner.embeddings else 0
        return samples

    monkeypatch.setattr(GlmTower, "encode", noted)
    monkeypatch.setattr(Runner, "launch", beside_the_tile)
    return tiles


@pytest.mark.parametrize(
    ("limits", "context", "fewest", "most"),
    [
        (None, 4096, 600, 1000),
        ({"image": 0, "video": 1}, 4096, 600, 1000),
        ({"image": 1, "video": 0}, 4096, 400, 720),
        ({"image": 1, "video": 1}, 64, 63, 64),
        ({"image": 1, "video": 1}, 2, 1, 2),
    ],
)
def test_the_largest_tile_that_the_limits_allow_is_measured_beside_a_step(glm, tiles, limits, context, fewest, most):
    llm = start(glm, gpu_memory_utilization=0.75, limit_mm_per_prompt=limits, max_model_len=context, dtype="float32")
    assert fewest <= tiles[0] <= most
    unused = 412 * MIB - 1024 * tiles[0] - cache_bytes(llm)  # without a tower, the cache gets 412 MiB of this share
    assert 0 <= unused < 24_576  # less than one more block
    assert llm.engine.info.kv_cache_tokens * 768 == cache_bytes(llm)


def test_with_media_turned_off_no_memory_goes_to_a_tower(glm, tiles):
    off = {"image": 0, "video": 0}
    start(glm, limit_mm_per_prompt=off)
    assert not tiles
    configs = [EngineConfig(model=str(glm), limit_mm_per_prompt=limits) for limits in (off, {"video": 0}, None)]
    room = DeviceMemory(total_bytes=24 * GIB, free_bytes=24 * GIB, is_gpu=True)
    blind, pictures, both = (preflight(config, room) for config in configs)
    assert blind.weight_bytes < pictures.weight_bytes == both.weight_bytes
    assert pictures.total_bytes < both.total_bytes


def test_a_step_is_measured_in_each_pause_in_which_the_tower_holds_more_than_before(glm, card, monkeypatch):
    model, held = start(glm, device="cpu").engine._model, []

    def encode(tile):
        for size in (5, 5, 9, 2, 9, 12, 1):
            held.append(size)
            yield 0

    monkeypatch.setattr(model.tower, "encode", encode)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: held[-1])
    card.steps.clear()
    encode_beside_a_step(model.runner, model.tower, TileShape(2, (28, 28)))
    assert card.steps == [(100, 7)] * 3


@pytest.mark.parametrize(
    "family",
    ["smolvlm", "qwen2_5_vl", "qwen3_vl", "molmo-7b-d", "minicpm-v-2.5", "minicpm-v-4.5", "molmo2", "minicpmv4_6"],
)
def test_every_tower_is_measured_at_start_and_then_answers_in_bfloat16(card, tmp_path, family):
    folder = FIXTURES / family if family in REMOTE else make_vision_checkpoint(tmp_path, family)
    chat, params = [user(part(picture(60, 40), detail="low"))], SamplingParams(max_tokens=1, temperature=0, logprobs=20)
    llms = start(folder, max_model_len=512), start(folder, max_model_len=512, device="cpu")
    assert card.steps[:2] == [(100 - 14 + 512 if family == "molmo2" else 100, 7)] * 2  # a whole context in one chunk
    got, expected = (llm.chat(chat, params, use_tqdm=False)[0].outputs[0].logprobs[0] for llm in llms)
    likeliest = list(expected)[:3]
    assert [got[i].logprob for i in likeliest] == pytest.approx([expected[i].logprob for i in likeliest], abs=0.25)


def test_a_float16_cache_is_refused_unless_the_model_is_float16_too(card, tiny):
    with pytest.raises(LoadError, match="kv_cache_dtype"):
        start(tiny, kv_cache_dtype="float16")
    assert start(tiny, kv_cache_dtype="float16", dtype="float16").engine.info.kv_cache_tokens > 0


def test_gemma_3_never_computes_in_float16_which_it_overflows(card, tmp_path):
    family, config = FAMILIES["gemma3"]
    edit_json(make_checkpoint(tmp_path, family, **config) / "config.json", dtype="float16")
    assert start(tmp_path).engine._model.runner.kernels.dtype == torch.bfloat16
    with pytest.raises(InvalidConfig, match="overflow float16"):
        start(tmp_path, dtype="half")
    assert not preflight(EngineConfig(model=str(tmp_path), dtype="half")).misfit  # a CPU computes in float32


def test_an_fp8_cache_holds_twice_the_tokens_as_the_estimate_says(card, tiny):
    llm = start(tiny, gpu_memory_utilization=0.75, kv_cache_dtype="fp8")
    assert (cache_bytes(llm), llm.engine.info.kv_cache_tokens) == (412 * MIB, 2 * 1_687_552)
    room = DeviceMemory(total_bytes=24 * GIB, free_bytes=24 * GIB, is_gpu=True)
    wide, narrow = (preflight(EngineConfig(model=str(tiny), kv_cache_dtype=one), room) for one in ("auto", "fp8_e5m2"))
    assert wide.cache_bytes == 2 * narrow.cache_bytes


def test_a_hybrids_states_are_taken_from_its_share_beside_the_kv_cache(card, tmp_path):
    llm = start(
        make_checkpoint(tmp_path, FAMILIES["qwen3.5"][0], **FAMILIES["qwen3.5"][1]), gpu_memory_utilization=0.75
    )
    keys_and_values, states = allocated_bytes(llm)
    assert llm.engine._model.runner.cache_size.states == 7 + 4 + 2 * 7
    assert 0 <= 412 * MIB - keys_and_values - states < 4096  # less than one more block
    assert generate(llm, "one", SamplingParams(ignore_eos=True))[0].outputs[0].finish_reason == "length"
