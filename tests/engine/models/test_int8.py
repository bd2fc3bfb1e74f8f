import pytest
import torch

from engine import LLM, SamplingParams
from engine.bench.cases import INT8, noise
from engine.bench.options import perplexity
from engine.kernels.quantization import SCHEMES
from engine.kernels.rounding import linear_weight
from engine.kernels.weights import join
from tests.checkpoints import make_checkpoint
from tests.engine.driving import answers, cramped, generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.models.families import FAMILIES

# The opening of Lincoln's Gettysburg Address, which is in the public domain.
ADDRESS = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those "
    "who here gave their lives that that nation might live. It is altogether fitting and proper that we should do this."
)


def rounded(weight, quantization=INT8):
    return linear_weight(weight, quantization, weight.device).dequantize()


def test_joining_and_reordering_rounded_weights_rounds_nothing_again():
    parts, order = [noise(5, 70), noise(600, 70, seed=1)], list(reversed(range(605)))
    (joined,) = join([linear_weight(part, INT8, part.device) for part in parts])
    assert torch.equal(joined.rows(order).dequantize(), rounded(torch.cat(parts).flip(0)))


def test_each_8_bit_weight_is_within_half_a_step_of_its_own_group():
    """A group's step is rounded up to a 32nd of the largest in its block."""
    weight = noise(600, 300) * torch.tensor([0.1] * 32 + [0] * 32 + [1] * 192 + [1e-20] * 44)
    for got, block in zip(rounded(weight).split(256, 1), weight.split(256, 1), strict=True):
        for errors, given in zip((got - block).abs().split(32, 1), block.split(32, 1), strict=True):
            assert (errors.amax(1) <= (given.abs().amax(1) + block.abs().amax(1) / 32) / 253).all()


@pytest.mark.parametrize("shift", [0, 5, -5])
def test_4_bit_weights_err_less_than_16_even_steps_over_each_groups_range(shift):
    weight = noise(100, 512) + shift
    groups = weight.view(100, 16, 32)
    lows, steps = groups.amin(2, keepdim=True), (groups.amax(2, keepdim=True) - groups.amin(2, keepdim=True)) / 15
    plain = ((groups - lows) / steps).round() * steps + lows
    assert (rounded(weight, SCHEMES["int4"]) - weight).norm() < (plain - groups).norm()


@pytest.mark.parametrize("value", [0.0, 3.0, -1e-3])
def test_4_bit_weights_keep_a_constant(value):
    assert torch.allclose(rounded(torch.full((2, 64), value), SCHEMES["int4"]), torch.tensor(value))


@pytest.mark.parametrize(
    ("family", "tied", "name"), [("llama", True, "int8"), ("qwen2", False, "int8"), ("qwen2", False, "int4")]
)
def test_a_model_is_transformers_with_rounded_weights_and_gives_the_same_answer_twice(tmp_path, family, tied, name):
    reference = load_reference(make_checkpoint(tmp_path, family, dtype="bfloat16", tie_word_embeddings=tied))
    for path, parameter in reference.named_parameters():
        scheme = SCHEMES[name] if ".layers." in path else INT8
        parameter.data = rounded(parameter.data, scheme) if parameter.ndim == 2 else parameter.data
    llm, prompts = LLM(tmp_path, quantization=name), random_prompts([1, 40, 70, 90])
    params = SamplingParams(seed=1, max_tokens=30, logprobs=5, ignore_eos=True)
    alone = [generate(llm, [prompt], params)[0] for prompt in prompts]
    assert worst_logprob_error(reference, alone) < 5e-3  # the products round their inputs to about 13 bits
    crowded = cramped(tmp_path, tokens=160, quantization=name, max_num_batched_tokens=9)
    assert answers(generate(crowded, prompts, params)) == answers(alone)


def test_smollm2_reads_english_about_as_well(smollm2_folder):
    (result,) = perplexity(str(smollm2_folder), "cpu", ADDRESS, 512)
    assert result["ratio"] != 1 and abs(result["ratio"] - 1) < 0.03  # a passage this short is noisy


def test_a_hybrid_loses_little_more_to_int8_than_llama(tmp_path):
    params, errors = SamplingParams(temperature=0, max_tokens=20, logprobs=5, ignore_eos=True), []
    for family, config in (("llama", {"num_hidden_layers": 3}), FAMILIES["qwen3.5"]):
        folder = make_checkpoint(tmp_path / family, family, **config)
        results = generate(LLM(folder, device="cpu", quantization="int8"), random_prompts([5, 40, 130]), params)
        errors.append(worst_logprob_error(load_reference(folder), results))
    assert 0 < errors[1] < 2.5 * errors[0]
