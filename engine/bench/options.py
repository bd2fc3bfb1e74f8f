"""Measures what an engine option gains or costs on a real model, beside the same engine without it in the same run."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from engine.bench.workloads import BenchmarkError
from engine.llm import LLM
from engine.types.params import SamplingParams
from engine.types.results import RequestOutput
from engine.types.structured import StructuredOutputsParams

Result = dict[str, Any]

ROUNDS = 3
WINDOW = 512
NARROWINGS: dict[str, dict[str, Any]] = {
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "cache": {"kv_cache_dtype": "float16"},
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 5}
CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = sum(line.price * line.quantity for line in order.lines)
        totals[order.customer] = totals.get(order.customer, 0) + price
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [f"{customer}: {total:.2f}" for customer, total in ranked]
"""
QUESTIONS = {
    "copying": [f"```python\n{CODE}```\nRename the function to `report`, and show the whole code."],
    "not copying": ["Why is the sky blue?", "Write a story about a lighthouse.", "How do I bake bread?"],
}
CHAT_QUESTIONS = [
    "Why is the sky blue?",
    "How do I bake bread?",
    "Write a story about a lighthouse.",
    "What should I see on a weekend in Rome?",
    "Explain the difference between a virus and a bacterium.",
    "Write a Python function that tells whether a number is prime.",
    "Help me write an email that asks my manager for a day off.",
    "What caused the First World War?",
]
CHAT_TOKENS = 100
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
PEOPLE = {"type": "array", "minItems": 50, "items": {"properties": PERSON, "required": list(PERSON), "type": "object"}}


def perplexity(model: str, device: str, text: str, max_tokens: int, narrowed: str = "int8") -> Iterator[Result]:
    """Yields a text's perplexity with and without int8 or int4 weights, or a float16 KV cache."""
    figures = {}
    for name, settings in (("without", {}), ("with", NARROWINGS[narrowed])):
        llm = LLM(model, device=device, **settings)
        ids = llm.get_tokenizer().encode(text, add_special_tokens=False, verbose=False)[:max_tokens]
        if len(ids) < 2:
            raise BenchmarkError("The text is too short to score.")
        windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
        results = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
        scored = [entry for result in results for entry in result.prompt_logprobs or () if entry]
        figures[name] = math.exp(-statistics.fmean(one.logprob for entry in scored for one in entry.values()))
        del llm
    ratio = figures["with"] / figures["without"]
    yield {"perplexity": {k: round(v, 3) for k, v in figures.items()}, "tokens": len(ids), "ratio": round(ratio, 4)}


def speculation(model: str, device: str) -> Iterator[Result]:
    """Yields the speed of one sequence at a time, with and without n-gram speculation.

    Prompts are cached by the first run, so the figures are mostly of decoding.
    """
    plain, speculating = (_llm(model, device, speculative_config=config) for config in (None, NGRAM))
    params = SamplingParams(temperature=0, max_tokens=128)
    for name, questions in QUESTIONS.items():

        def answer(llm: LLM, questions: list[str] = questions) -> list[RequestOutput]:
            return [llm.chat(_chat(question), params, use_tqdm=False)[0] for question in questions]

        yield {"speculation": name} | _compare(lambda: answer(plain), lambda: answer(speculating))


def draft_model(model: str, device: str, config: dict[str, Any]) -> Iterator[Result]:
    """Yields the time to answer each chat question alone, with and without a draft model, and then the totals.

    Each is asked once of either engine, in turns, so the times include its prompt. On a CPU the texts must be equal.
    """
    engines = {"without": _llm(model, device), "with": _llm(model, device, speculative_config=config)}
    for llm in engines.values():
        llm.chat(_chat("Hello! Who are you?"), SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
    speculator, params = engines["with"].engine.speculator, SamplingParams(temperature=0, max_tokens=CHAT_TOKENS)
    assert speculator is not None
    speculator.drafted = speculator.accepted = 0
    totals, tokens, all_same = dict.fromkeys(engines, 0.0), 0, True
    for number, question in enumerate(CHAT_QUESTIONS):
        seconds, answers = {}, {}
        for name in sorted(engines, reverse=number % 2 == 0):
            start = time.perf_counter()
            (answers[name],) = engines[name].chat(_chat(question), params, use_tqdm=False)[0].outputs
            seconds[name] = time.perf_counter() - start
            totals[name] += seconds[name]
        same, count = answers["with"] == answers["without"], len(answers["without"].token_ids)
        tokens, all_same = tokens + count, all_same and same
        yield {"question": question, "tokens": count, "same_text": same} | _times(seconds)
    counts = {"drafted": speculator.drafted, "accepted": speculator.accepted}
    yield {"speculation": config, "tokens": tokens, "same_text": all_same} | counts | _times(totals)
    if not all_same and engines["with"].engine.info.device == "cpu":
        raise BenchmarkError("The draft model changed an answer.")


def _times(seconds: dict[str, float]) -> Result:
    without, with_it = seconds["without"], seconds["with"]
    return {"seconds_without": round(without, 2), "with": round(with_it, 2), "ratio": round(without / with_it, 3)}


def structure(model: str, device: str) -> Iterator[Result]:
    """Yields the speed of 16 requests of 64 tokens each, with and without a JSON schema.

    The schema asks for more tokens than that, so the two batches stay equally full.
    """
    llm, chats = _llm(model, device), [_chat(f"List {50 + i} people as JSON.") for i in range(16)]

    def answer(constraint: StructuredOutputsParams | None) -> list[RequestOutput]:
        params = SamplingParams(temperature=1, max_tokens=64, ignore_eos=True, structured_outputs=constraint)
        return llm.chat(chats, params, use_tqdm=False)

    people = StructuredOutputsParams(json=PEOPLE)
    yield {"structure": "a JSON schema"} | _compare(lambda: answer(None), lambda: answer(people))


def _llm(model: str, device: str, **settings: Any) -> LLM:
    return LLM(model, device=device, gpu_memory_utilization=0.4, seed=0, **settings)


def _chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _compare(*sides: Callable[[], list[RequestOutput]]) -> Result:
    """Returns the median tokens a second without and with an option, from alternating runs after a warm-up."""

    def rate(run: Callable[[], list[RequestOutput]]) -> float:
        start = time.perf_counter()
        return sum(len(result.outputs[0].token_ids) for result in run()) / (time.perf_counter() - start)

    rounds = [list(map(rate, sides)) for _ in range(ROUNDS + 1)][1:]
    without, with_it = map(statistics.median, zip(*rounds, strict=True))
    return {"tokens_per_s_without": round(without, 1), "with": round(with_it, 1), "ratio": round(with_it / without, 3)}
