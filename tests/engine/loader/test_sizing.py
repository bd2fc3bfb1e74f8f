"""The context and sequences that a model gets by default are what fits, and the estimate behind them is true."""

import pytest

from engine import LLM, EngineConfig, InvalidConfig, SamplingParams
from engine.bench.gpu.plan import LLAMA_8B, QWEN3_SMALLEST, folder_with, shape
from engine.loader.estimate import ResolvedModel
from engine.loader.memory.sizing import GIB, DeviceMemory
from engine.loader.preflight import preflight
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.driving import generate
from tests.engine.transformers_backend.architectures import QWEN3_NEXT
from tests.workers.nvidia import UNUSABLE, needs_torch_with_cuda

MIB = 2**20
L4 = DeviceMemory(
    total_bytes=23034 * MIB, free_bytes=22500 * MIB, is_gpu=True
)  # the smallest card that is sold as 24 GB
H100 = DeviceMemory(total_bytes=81559 * MIB, free_bytes=81000 * MIB, is_gpu=True)
LONG = {"max_position_embeddings": 131072}
QWEN3_5_9B = shape("qwen3_5_text", 32, 4096, 16, 4, 256, 12288, 248320) | {
    "max_position_embeddings": 262144,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
STATE_BYTES = 24 * 32 * 128 * 128 * 4  # of that model: layers, heads, keys by values, float32


def checked(config, memory, **settings):
    with folder_with(config) as folder:
        return preflight(EngineConfig(model=str(folder), load_format="dummy", **settings), memory)


def test_quantized_weights_are_sized_from_the_config_and_advice_names_a_rounding_that_would_fit():
    plain = shape("qwen3", 64, 5120, 64, 8, 128, 25600, 151936) | {"tie_word_embeddings": False}  # Qwen3-32B
    awq = plain | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    assert checked(awq, H100).weight_bytes == pytest.approx(19.9e9, rel=0.01)  # 31.2e9 at 4.3 bits, and 1.56e9 at 16
    for config, gigabytes, advice in ((plain, 48, "to int8"), (plain, 28, "to int4"), (awq, 16, "a smaller model")):
        memory = DeviceMemory(total_bytes=gigabytes * 10**9, free_bytes=gigabytes * 10**9, is_gpu=True)
        assert advice in checked(config, memory).misfit


@pytest.mark.parametrize(
    ("config", "memory", "at_least"),
    [
        (
            QWEN3_SMALLEST | {"max_position_embeddings": 40960},
            DeviceMemory(total_bytes=10**10, free_bytes=10**10),
            20_000,
        ),
        (
            shape("llama", 24, 2048, 32, 32, 64, 8192, 49152),
            DeviceMemory(total_bytes=6 * GIB, free_bytes=6 * GIB),
            4096,
        ),
        (LLAMA_8B | LONG, L4, 20_000),
        (LLAMA_8B | LONG | {"num_hidden_layers": 42}, L4, 4096),  # its weights leave less than a usual share needs
        (shape("qwen3", 64, 5120, 64, 8, 128, 25600, 151936) | LONG, H100, 20_000),
    ],
    ids=["0.6B in 10 GB", "1.7B in 6 GiB", "8B on 24 GB", "10B on 24 GB", "32B on 80 GB"],
)
def test_a_model_whose_whole_context_does_not_fit_gets_a_shorter_one(config, memory, at_least):
    found, whole = checked(config, memory), config["max_position_embeddings"]
    assert at_least <= found.context < whole and found.sequences >= 8
    assert found.weight_bytes + found.cache_bytes < found.total_bytes <= memory.free_bytes
    assert f"{found.context} tokens instead of {whole}" in found.shortened and not found.misfit
    refusal = checked(config, memory, max_model_len=whole).misfit
    advised = int(refusal.partition("Set max_model_len to ")[2].split()[0])
    assert checked(config, memory, max_model_len=advised).context == advised >= found.context


def test_a_small_model_on_an_empty_card_has_cache_for_all_its_sequences_and_leaves_half_of_the_card():
    def tokens_a_sequence(share):
        return (share - estimate.total_bytes + estimate.cache_bytes) / (28 * 2 * 8 * 128 * 2) / estimate.sequences

    with folder_with(QWEN3_SMALLEST | {"max_position_embeddings": 40960}) as folder:
        estimate = ResolvedModel.of(EngineConfig(model=str(folder), load_format="dummy")).estimate(H100)
    needs, free = estimate.needs(H100), H100.free_bytes
    first = needs.full_share(free)
    assert tokens_a_sequence(first) > 1200 and free - first >= H100.total_bytes // 2  # room to load it again, too
    assert 300 < tokens_a_sequence(needs.full_share(free - first)) < 350
    assert 2 * needs.full_share(free - needs.modest_bytes, [needs.whole_bytes - needs.modest_bytes]) <= first + 1
    few = estimate.lowered(40960, 32)
    assert few.full_share(H100) - few.total_bytes + few.cache_bytes == 32 * 4096 * (28 * 2 * 8 * 128 * 2)


def test_a_model_that_fits_keeps_its_context_and_sequences():
    found = checked(LLAMA_8B | LONG, H100)
    assert (found.context, found.sequences, found.shortened) == (131072, 256, "")
    assert (found.weight_bytes, found.cache_bytes) == (2 * 8_030_261_248, 16 * GIB)


def test_recurrent_states_are_counted_and_decide_the_number_of_sequences():
    large, small = checked(QWEN3_5_9B, H100), checked(QWEN3_5_9B, L4)
    assert (large.context, large.sequences) == (262144, 256)
    assert 8 <= small.sequences < 64 and f"{small.sequences} sequences at once instead of 256" in small.shortened
    for found, memory in ((large, H100), (small, L4)):
        counted = found.weight_bytes + found.cache_bytes + found.sequences * STATE_BYTES
        assert counted < found.total_bytes <= 0.9 * memory.total_bytes
    assert "Set max_num_seqs to" in checked(QWEN3_5_9B, L4, max_num_seqs=256).misfit


LATENT = {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "qk_nope_head_dim": 40, "v_head_dim": 16, "head_dim": 8}


@pytest.mark.parametrize(
    ("family", "config"), [("qwen3_next", QWEN3_NEXT), ("deepseek_v3", LATENT | {"kv_lora_rank": 8, "q_lora_rank": 8})]
)
def test_the_cache_and_states_that_are_foreseen_are_those_that_the_model_keeps(tmp_path, family, config):
    from engine.transformers_backend.states import state_bytes

    folder = make_checkpoint(tmp_path, family, **config)
    model = ResolvedModel.of(EngineConfig(model=str(folder), kv_cache_memory_bytes=MIB))
    foreseen = model.estimate(DeviceMemory(total_bytes=GIB, free_bytes=GIB))
    llm, kept = LLM(folder, kernels="reference"), []
    runner = llm.engine._model.runner
    sample = runner.sample
    runner.sample = lambda chunks: kept.append(state_bytes(runner._model.states.by_sequence)) or sample(chunks)
    generate(llm, "one two", SamplingParams(max_tokens=1))
    assert (foreseen.block_bytes, foreseen.state_bytes) == (
        runner.cache_spec.block_bytes(runner.kernels.block_bytes),
        kept[0],
    )


def test_an_engine_in_little_memory_shortens_its_context_says_so_and_answers(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("engine.host.machine.available_memory", lambda: GIB // 2)
    llm = LLM(make_checkpoint(tmp_path, max_position_embeddings=2**22))
    info = llm.engine.info
    assert 4096 <= info.max_model_len <= info.kv_cache_tokens < GIB // 2 // 512
    assert f"{info.max_model_len} tokens instead of {2**22}" in caplog.text
    assert generate(llm, "one", SamplingParams(ignore_eos=True))[0].outputs[0].finish_reason == "length"


def test_weights_are_counted_as_they_are_stored_whatever_the_config_says(tmp_path):
    edit_json(make_checkpoint(tmp_path) / "config.json", dtype="bfloat16")
    size = (tmp_path / "model.safetensors").stat().st_size
    assert 0.98 * size < preflight(EngineConfig(model=str(tmp_path))).weight_bytes < size


@needs_torch_with_cuda
@pytest.mark.parametrize("cause", UNUSABLE)
def test_a_driver_that_cannot_be_used_gives_the_cpu_with_one_line_that_says_why(
    tiny, tmp_path, monkeypatch, caplog, cause
):
    monkeypatch.setenv("PATH", UNUSABLE[cause](tmp_path)["PATH"])
    assert LLM(tiny).engine.info.device == "cpu"
    [line] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "runs on the CPU" in line and cause in line
    with pytest.raises(InvalidConfig, match=cause):
        LLM(tiny, device="cuda")
