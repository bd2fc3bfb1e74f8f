"""Whole models of each family, and adapters, on the GPU's kernels under Triton's interpreter."""

import pytest
import torch

from engine import LLM, SamplingParams
from engine.types.lora import LoRARequest
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.engine.driving import LOOPS, generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.kernels.interpreting import MARKS, interpreted
from tests.engine.models.families import FAMILIES

pytestmark = [*MARKS, pytest.mark.long]

PARAMS = SamplingParams(temperature=0, max_tokens=2, logprobs=10, ignore_eos=True)
# Between them, these have every part that the others have.
DISTINCT = ["gemma4 with shared caches and an input for each layer", "gemma4 with experts", "phi4-mini", "gpt-oss"]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr("engine.loader.startup.open_device", interpreted(torch.float32))
    limits = {"max_num_seqs": 4, "max_model_len": 128, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 2**22}
    return lambda folder: LLM(folder, **limits, **LOOPS["as on a GPU"])


@pytest.mark.parametrize("name", DISTINCT)
def test_a_family_has_transformers_logprobs(tmp_path, load, name):
    family, config = FAMILIES[name]
    reference = load_reference(make_checkpoint(tmp_path, family, **config))
    assert worst_logprob_error(reference, generate(load(tmp_path), random_prompts([1, 22]), PARAMS)) < 2e-4


def test_a_hybrid_with_experts_continues_from_a_kept_state(tmp_path, load):
    family, config = FAMILIES["qwen3.5-moe"]
    config = config | {"num_hidden_layers": 2, "layer_types": config["layer_types"][:2]}
    reference, llm = load_reference(make_checkpoint(tmp_path, family, **config)), load(tmp_path)
    (prompt,) = random_prompts([34])
    results = generate(llm, [prompt, [3]], PARAMS) + generate(llm, [[*prompt, 7]], PARAMS)
    assert worst_logprob_error(reference, results) < 2e-4
    assert results[-1].num_cached_tokens == 32


def test_two_adapters_and_their_base_share_steps_and_have_pefts_logprobs(tiny, tmp_path, load):
    references = [load_reference(tiny), *(make_adapter(tiny, tmp_path / str(r), seed=r, r=r) for r in (3, 9))]
    requests = [None, *(LoRARequest(str(r), r, str(tmp_path / str(r))) for r in (3, 9))]
    results = load(tiny).generate(random_prompts([3, 4, 5]), PARAMS, use_tqdm=False, lora_request=requests)
    assert all(worst_logprob_error(one, [result]) < 2e-4 for one, result in zip(references, results, strict=True))
