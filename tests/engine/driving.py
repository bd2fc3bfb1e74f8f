"""Ways to drive an engine and to judge what it returns."""

import random

import torch
from transformers import AutoModelForCausalLM

from engine import LLM
from engine.loader.memory.cache_sizing import CacheSizing

PADDED = {"cudagraph_capture_sizes": [2, 5, 8]}
LOOPS = {"plain": {}, "padded": PADDED, "as on a GPU": {**PADDED, "async_scheduling": True}}


def random_prompts(lengths, vocab_size=300, seed=0):
    chooser = random.Random(seed)
    return [[chooser.randrange(3, vocab_size) for _ in range(length)] for length in lengths]


def generate(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def answers(results):
    """Everything about the outputs, for comparing bit for bit."""
    return [result.outputs for result in results]


def cramped(folder, *, tokens, **settings):
    """An engine whose KV cache holds only one sequence of so many tokens, so that a crowd forces preemption."""
    model = LLM(folder, max_model_len=tokens, **settings).engine._model
    size = sum(least_cache_bytes(runner, tokens) for runner in (model.runner, model.draft) if runner)
    return LLM(folder, max_model_len=tokens, kv_cache_memory_bytes=size, **settings)


def least_cache_bytes(runner, tokens):
    chunk = runner.limits.token_budget + runner.limits.unsplit
    sizing = CacheSizing(spec=runner.cache_spec, of_layers=runner.kernels.block_bytes, longest_chunk=lambda _: chunk)
    return sizing.least_bytes(tokens, runner.limits.max_sequences)


def drain(engine):
    deltas = []
    while engine.has_work:
        deltas += engine.step()
    return deltas


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def reference_logits(reference, result, output):
    """transformers' logits for each token that we generated."""
    ids = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
    with torch.no_grad():
        return reference(ids, logits_to_keep=len(output.token_ids)).logits[0]


def worst_logprob_error(reference, results):
    errors = []
    for result in results:
        for output in result.outputs:
            expected = reference_logits(reference, result, output).log_softmax(-1)
            for row, reported in zip(expected, output.logprobs, strict=True):
                errors += [abs(row[token].item() - entry.logprob) for token, entry in reported.items()]
    return torch.tensor(errors).max().item()
