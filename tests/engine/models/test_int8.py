import pytest
import torch

from engine import LLM, SamplingParams
from engine.bench.cases import INT8, noise
from engine.bench.options import perplexity
from engine.kernels.weights import concatenate, dequantize, linear_weight
from tests.checkpoints import make_checkpoint
from tests.engine.driving import answers, cramped, generate, load_reference, random_prompts, worst_logprob_error

# The opening of Lincoln's Gettysburg Address, which is in the public domain.
ADDRESS = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those "
    "who here gave their lives that that nation might live. It is altogether fitting and proper that we should do this."
)


def rounded(weight):
    return dequantize(*linear_weight(weight, INT8, weight.device), weight.shape[1])


def test_joining_and_reordering_rounded_weights_rounds_nothing_again():
    parts, order = [noise(5, 70), noise(600, 70, seed=1)], list(reversed(range(605)))
    joined = concatenate([linear_weight(part, INT8, part.device) for part in parts], order)
    assert torch.equal(dequantize(*joined, 70), rounded(torch.cat(parts).flip(0)))


def test_each_weight_is_within_half_a_step_of_its_own_group():
    weight = noise(600, 70) * torch.tensor([1e-20] * 32 + [0] * 32 + [1e4] * 6)
    for got, given in zip(rounded(weight).split(32, 1), weight.split(32, 1), strict=True):
        assert ((got - given).abs() <= given.abs().amax(1, keepdim=True) / 252).all()


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False)])
def test_a_model_is_transformers_with_rounded_weights_and_gives_the_same_answer_twice(tmp_path, family, tied):
    reference = load_reference(make_checkpoint(tmp_path, family, dtype="bfloat16", tie_word_embeddings=tied))
    for parameter in reference.parameters():
        parameter.data = rounded(parameter.data) if parameter.ndim == 2 else parameter.data
    llm, prompts = LLM(tmp_path, quantization="int8"), random_prompts([1, 40, 70, 90])
    params = SamplingParams(seed=1, max_tokens=30, logprobs=5, ignore_eos=True)
    alone = [generate(llm, [prompt], params)[0] for prompt in prompts]
    assert worst_logprob_error(reference, alone) < 2e-3  # the products round their inputs to 16 bits
    crowded = cramped(tmp_path, tokens=160, quantization="int8", max_num_batched_tokens=9)
    assert answers(generate(crowded, prompts, params)) == answers(alone)


def test_smollm2_reads_english_about_as_well(smollm2_folder):
    (result,) = perplexity(str(smollm2_folder), "cpu", ADDRESS, 512)
    assert result["ratio"] != 1 and abs(result["ratio"] - 1) < 0.03  # a passage this short is noisy
