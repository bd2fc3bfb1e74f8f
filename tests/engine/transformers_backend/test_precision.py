"""The dtype that a GPU serves a model in, on a pretended card whose tensors are really on the CPU."""

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.olmo2 import modeling_olmo2

from engine import LLM, LoadError, SamplingParams, UnsupportedModel
from tests.checkpoints import make_checkpoint
from tests.engine.driving import generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.loader.test_gpu_memory import card  # noqa: F401
from tests.engine.models.test_checkpoints import edit_tensors
from tests.engine.transformers_backend.architectures import ARCHITECTURES

pytestmark = pytest.mark.usefixtures("card")

PARAMS = SamplingParams(seed=1, max_tokens=4, logprobs=5, ignore_eos=True)


def start(model, **settings):
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64, "kv_cache_memory_bytes": 2**23}
    return LLM(model, kernels="reference", **small, **settings)


def served(llm, prompts=None):
    """The dtype, and the worst logprob's error against transformers in float32."""
    results = generate(llm, prompts or random_prompts([5, 20]), PARAMS)
    return llm.engine._model.runner.kernels.dtype, worst_logprob_error(load_reference(llm.engine.info.folder), results)


def with_logits_near(level, folder, dtype):
    """As GPT-2's are near -100 and Pythia's near 800: one constant channel adds the same to every token's."""
    tensors = load_file(make_checkpoint(folder, "gpt2", dtype=dtype, tie_word_embeddings=False) / "model.safetensors")
    scale, bias, head = (
        tensors[name] for name in ("transformer.ln_f.weight", "transformer.ln_f.bias", "lm_head.weight")
    )
    scale[0], bias[0], head[:, 0] = 0, level / 16, 16
    edit_tensors(folder, tensors)
    return folder


@pytest.mark.parametrize(
    ("stored", "level", "dtype", "tolerance"),
    [
        ("float32", 0, torch.bfloat16, 0.15),
        ("float32", -100, torch.float16, 0.08),
        ("float32", 800, torch.float32, 1e-3),
        ("float16", 0, torch.float16, 0.03),
        ("float16", 800, torch.float32, 1e-3),
        ("bfloat16", 0, torch.bfloat16, 0.15),
        ("bfloat16", 800, torch.float32, 1e-3),
    ],
    ids=str,
)
def test_the_default_is_the_first_dtype_that_gives_right_answers(tmp_path, caplog, stored, level, dtype, tolerance):
    chosen, error = served(start(with_logits_near(level, tmp_path, stored)))
    assert chosen == dtype and error < tolerance
    assert ("needs more precision" in caplog.text) == bool(level)


def test_a_dtype_that_was_asked_for_is_kept_unless_it_is_far_off(tmp_path):
    folder = with_logits_near(800, tmp_path, "float16")
    assert served(start(folder, dtype="float16"))[0] == torch.float16
    with pytest.raises(LoadError, match=r"more precision than bfloat16 .* \d+% off .* set it to float32"):
        start(folder, dtype="bfloat16")


def test_overflow_is_named_and_avoided(tmp_path):
    folder = with_logits_near(80_000, tmp_path, "float16")
    with pytest.raises(LoadError, match="than float16 has: it overflows"):
        start(folder, dtype="float16")
    assert served(start(folder))[0] == torch.float32


def test_a_cpu_refuses_to_round_weights_that_cannot_bear_it(tmp_path):
    tensors = load_file(with_logits_near(16, tmp_path, "float32") / "model.safetensors")
    tensors["lm_head.weight"][:, 0] = 2000 + 3 * torch.linspace(-1, 1, len(tensors["lm_head.weight"]))
    edit_tensors(tmp_path, tensors)
    with pytest.raises(LoadError, match="more precision than bfloat16"):
        start(tmp_path, device="cpu", dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_layers_that_mix_rows_are_still_blamed_in_sixteen_bits(tmp_path, monkeypatch, dtype):
    original = modeling_olmo2.Olmo2MLP.forward
    shifted = lambda self, x: original(self, x + torch.nn.functional.pad(x, (0, 0, 3, -3)))  # noqa: E731
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", shifted)
    with pytest.raises(UnsupportedModel, match="layers mix tokens"):
        start(make_checkpoint(tmp_path, "olmo2"), dtype=dtype)


def test_positions_that_do_not_start_at_zero_are_named_in_sixteen_bits(tmp_path):
    with pytest.raises(UnsupportedModel, match="from zero"):
        start(make_checkpoint(tmp_path, "roberta", is_decoder=True))


@pytest.mark.parametrize(("family", "quantization"), [("qwen3_next", None), ("olmoe", "int8")])
def test_the_reference_holds_little_of_a_model_in_float32_at_once(tmp_path, family, quantization):
    class Peak(TorchDispatchMode):
        """Counts the values in float32 copies of matrices that are alive."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            is_copy = func is torch.ops.aten._to_copy.default and not out.is_meta
            if is_copy and out.dtype == torch.float32 and out.shape in shapes:
                held[StorageWeakRef(out.untyped_storage())] = out.numel()
                peaks.append(sum(count for storage, count in held.items() if not storage.expired()))
            return out

    config = {name: value for name, value in ARCHITECTURES[family].items() if name != "layer_types"}
    folder = make_checkpoint(tmp_path, family, dtype="bfloat16", **config, num_hidden_layers=4)
    matrices = [one for one in load_reference(folder).parameters() if one.ndim > 1]
    shapes, held, peaks = {shape for one in matrices for shape in (one.shape, one.shape[-2:])}, {}, []
    with Peak():
        llm = start(folder, quantization=quantization)
    assert llm.engine._model.runner.kernels.dtype == torch.bfloat16
    assert 0 < max(peaks) < sum(one.numel() for one in matrices) / 4


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "dtype", "tolerance"),
    [("openai-community/gpt2", torch.float16, 0.08), ("EleutherAI/pythia-160m", torch.float32, 5e-3)],
)
def test_published_weights_are_served_rightly_by_default(card, model, dtype, tolerance):  # noqa: F811
    card.total_memory = card.free = 24 * 2**30
    chosen, error = served(start(model), ["Hello, my name is", "It was a bright cold day in April, and"])
    assert chosen == dtype and error < tolerance


@pytest.mark.long
def test_pythia_is_refused_in_bfloat16_for_its_precision(card):  # noqa: F811
    card.total_memory = card.free = 24 * 2**30
    with pytest.raises(LoadError, match="more precision than bfloat16"):
        start("EleutherAI/pythia-160m", dtype="bfloat16")
