"""Steps that read prompts are padded to a captured shape, as decode steps are."""

import random
from types import SimpleNamespace

import pytest
import torch

from engine import LLM, SamplingParams
from engine.bench.gpu.plan import LLAMA_8B, QWEN3_SMALLEST
from engine.loader.gpu import Gpu
from engine.models.model_config import ModelConfig
from engine.models.spec import read_spec
from engine.runner.buffers import StepShape
from engine.runner.decoder_runner import DecoderRunner
from engine.runner.limits import StepLimits, logit_rows
from engine.runner.padding import CaptureSizes, PaddedShapes
from tests.checkpoints import make_checkpoint
from tests.engine.driving import answers, generate, random_prompts
from tests.engine.models.families import FAMILIES


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_every_step_is_a_replay_of_what_was_captured_at_the_start_and_no_answer_changes(tmp_path, monkeypatch, family):
    folder = make_checkpoint(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    prompts, limits = random_prompts([1, 2, 90, 7, 33, 3]), {"max_num_seqs": 4, "max_num_batched_tokens": 40}
    params = [SamplingParams(seed=i, max_tokens=2 + 3 * i, logprobs=3, prompt_logprobs=1) for i in range(len(prompts))]
    expected = generate(LLM(folder, **limits), prompts, params)
    padded = LLM(folder, cudagraph_capture_sizes=[2, 4, 16, 40], async_scheduling=True, **limits)
    monkeypatch.delattr(DecoderRunner, "_forward")
    got = generate(padded, prompts, params)
    assert answers(got) == answers(expected)
    assert [one.prompt_logprobs for one in got] == [one.prompt_logprobs for one in expected]


def test_a_padded_shape_holds_any_step_of_its_rows_and_fits_the_buffer():
    for chance in map(random.Random, range(2000)):
        sequences, span_rows = chance.randint(1, 40), chance.choice([1, 2, 5, 32])
        limits = StepLimits(token_budget=200, max_sequences=sequences, context=999)
        lengths = [chance.choice([1, 1, 2, 3, chance.randint(1, 40)]) for _ in range(chance.randint(1, sequences))]
        samples = min(sum(lengths), logit_rows(sequences))  # as with draft tokens
        shape = StepShape(sum(lengths), samples, sum(-(-one // span_rows) for one in lengths), len(lengths))
        sizes = [*chance.sample(range(1, 300), 30), sequences, 200]
        padded = PaddedShapes(CaptureSizes(sizes, sizes), limits, span_rows, has_states=True).find(shape, len(lengths))
        assert (padded is None) == (shape.rows > 200)
        largest = StepShape(200, logit_rows(sequences), sequences + 200 // span_rows, sequences)
        assert not padded or all(a <= b <= c for a, b, c in zip(shape, padded, largest, strict=True))
        assert not padded or (padded.rows == padded.states) == (max(lengths) == 1)


@pytest.mark.parametrize(
    ("config", "budget", "largest"), [(QWEN3_SMALLEST, 8192, 4096), (QWEN3_SMALLEST, 300, 300), (LLAMA_8B, 8192, 512)]
)
def test_a_gpu_captures_few_mixed_steps_and_none_that_outlasts_its_launches(config, budget, largest):
    gpu = SimpleNamespace(kernels=SimpleNamespace(dtype=torch.bfloat16))
    limits = StepLimits(token_budget=budget, max_sequences=256, context=8192)
    sizes = Gpu.capture_sizes(gpu, limits, ModelConfig.of(read_spec(config)))
    assert (max(sizes.decode), max(sizes.mixed)) == (256, largest) and len(sizes.mixed) <= 26
