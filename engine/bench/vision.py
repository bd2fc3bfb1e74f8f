"""Measures a picture's time to first token beside transformers in float32, and how long it stalls a running stream."""

import statistics
import time
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image

from engine.bench.workloads import BenchmarkError
from engine.chat.prompts import PromptBuilder
from engine.llm import LLM
from engine.types.messages import EngineRequest
from engine.types.params import SamplingParams

QUESTIONS = ("Describe this picture.", "Which colours does it have?")
FIRST_TOKEN = SamplingParams(temperature=0, max_tokens=1)


class TransformersBaseline:
    """The same model in transformers. It needs torchvision, which the engine doesn't."""

    def __init__(self, folder: str, device: str) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self._processor = AutoProcessor.from_pretrained(folder)
        self._model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).to(device)

    def ask(self, image: Image.Image, question: str) -> None:
        content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self._processor.apply_chat_template([{"role": "user", "content": content}], **options)
        self._model.generate(**inputs.to(self._model.device), max_new_tokens=1, do_sample=False).tolist()


def measure(model: str, device: str, rounds: int) -> Iterator[dict[str, Any]]:
    """Yields the times to first token, and then a stream's longest pause.

    Each round has a new picture, and asks both sides two questions about it, starting from the PIL image.
    """
    llm = LLM(model, device=device)
    if "image" not in llm.engine.info.media_limits:
        raise BenchmarkError(f"{model} takes no pictures.")
    baseline, pictures = TransformersBaseline(llm.engine.info.folder, llm.engine.info.device), map(_picture, count())

    def ours(image: Image.Image, question: str) -> None:
        llm.chat(_chat(image, question), FIRST_TOKEN, use_tqdm=False)

    seconds: dict[tuple[str, str], list[float]] = {}
    for number in range(rounds + 1):
        image = next(pictures)
        for side, ask in (("ours", ours), ("transformers", baseline.ask)):
            for question in QUESTIONS if number else QUESTIONS[:1]:  # the first round only warms up
                start = time.perf_counter()
                ask(image, question)
                seconds.setdefault((side, question), []).extend([time.perf_counter() - start] if number else [])
    for name, question in zip(("a new picture", "a second question"), QUESTIONS, strict=True):
        own, theirs = (statistics.median(seconds[side, question]) for side in ("ours", "transformers"))
        times = {"first_token_s": round(own, 3), "transformers_s": round(theirs, 3), "ratio": round(theirs / own, 2)}
        yield {"workload": name, **times}
    yield {"workload": "a stream beside a new picture", **_pauses(llm, next(pictures))}


def _pauses(llm: LLM, image: Image.Image) -> dict[str, float]:
    """Returns a stream's longest gap between tokens while a picture is encoded, and the time that one tile takes."""
    engine, prompts = llm.engine, PromptBuilder(llm.engine.info)
    prompt = prompts.from_chat(_chat(image, QUESTIONS[0]))
    engine.add(EngineRequest("stream", prompts.from_text("Once"), SamplingParams(max_tokens=None, ignore_eos=True)))
    engine.step()
    engine.add(EngineRequest("picture", prompt, FIRST_TOKEN))
    token_times, encoded_at, stepped = [time.perf_counter()], 0.0, set[str]()
    while "picture" not in stepped:
        encoding = bool(engine.encoder.jobs)
        stepped = {delta.request_id for delta in engine.step()}
        token_times += [time.perf_counter()] * ("stream" in stepped)
        encoded_at = time.perf_counter() if encoding else encoded_at
    engine.reset()
    tile = (encoded_at - token_times[0]) / len(prompt.media[0].tiles)
    return {"longest_pause_s": round(max(b - a for a, b in pairwise(token_times)), 3), "one_tile_s": round(tile, 3)}


def _picture(seed: int) -> Image.Image:
    blobs = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    return Image.fromarray(blobs).resize((640, 480), Image.Resampling.BICUBIC)


def _chat(image: Image.Image, question: str) -> list[dict[str, Any]]:
    content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]
