"""Lays out a trial's report for its page and for its export. Content is added only for those who may read it."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from inference_site.batches.models import Batch
from inference_site.batches.results import row_pages
from inference_site.batches.trial import Report, Side
from inference_site.batches.trial_report import Pair, is_valid, with_originals
from inference_site.common.threads import on_database_thread
from inference_site.console.transcript import Transcript, excerpt
from inference_site.jobs.models import Request
from inference_site.protocols.rendering import json_line
from inference_site.registry.aliases import Alias
from inference_site.registry.models import ServedModel
from inference_site.registry.names import find_target

SHOWN_CHARACTERS = 4000  # of each answer


def figures(side: Side, report: Report) -> dict[str, Any]:
    """Returns one side's column of the report."""
    prompt, completion = (sum(getattr(one, name) for one in side.tokens.values()) for name in ("prompt", "completion"))
    return {
        "errors": side.errors,
        "valid_structured": side.valid,
        "cut_off": side.cut_off,
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "mean_answer_tokens": completion / report.answered if report.answered else None,
        "longest_answer_tokens": side.longest,
        "cost": _cost(side),
    }


def furthest(ids: list[str], *, readable: bool) -> list[dict[str, Any]]:
    """Returns these copies beside their originals, with the place where their answers part."""
    copies = Request.objects.defer("body", "inputs").in_bulk(ids)
    return [_shown(pair, readable) for pair in with_originals([copies[pk] for pk in ids if pk in copies])]


def movable_aliases(batch: Batch) -> list[Alias]:
    """Returns the alias that a trial was started from, or else those that lead to one of the models compared."""
    if started_from := list(Alias.objects.filter(pk=batch.trial.alias_id)):
        return started_from
    return list(Alias.objects.filter(model__in=[*batch.report.models, batch.trial.candidate]))


async def exported(batch: Batch, *, readable: bool) -> AsyncIterator[bytes]:
    """Yields the report as a line of JSON, and then a line for each pair."""
    chunks = _chunks(batch, readable)
    while (chunk := await on_database_thread(next, chunks, None)) is not None:
        yield chunk


def _cost(side: Side) -> float | None:
    """Returns what the tokens cost at their models' present prices, or None unless all of those have prices."""
    total = 0.0
    for name, tokens in side.tokens.items():
        model = target.model if (target := find_target(name)) else ServedModel.objects.filter(name=name).first()
        if model is None or model.prices is None:
            return None
        total += model.prices.cost(tokens.prompt, tokens.cached, tokens.completion)
    return total if side.tokens else None


def _shown(pair: Pair, readable: bool) -> dict[str, Any]:
    differences = pair.comparison.differences
    return pair._asdict() | {
        "parting": next(iter(differences.items()), None),
        "asked": excerpt(pair.original, None)[0] if readable else "",
        "sides": [(row, Transcript(row, SHOWN_CHARACTERS).answers(differences)) for row in pair[:2] if readable],
    }


def _chunks(batch: Batch, readable: bool) -> Iterator[bytes]:
    report: Report = batch.report
    counts = {name: value for name, value in msgspec.structs.asdict(report).items() if isinstance(value, int)}
    head = {"object": "trial", "id": batch.pk, "status": batch.status, "chosen": batch.trial.chosen, **counts}
    head["original"] = {"models": report.models, **figures(report.original, report)}
    head["candidate"] = {"model": batch.trial.candidate, **figures(report.candidate, report)}
    yield json_line(head) + b"\n"
    for page in row_pages(batch):
        yield b"".join(json_line(_pair_line(pair, readable)) + b"\n" for pair in with_originals(page))


def _pair_line(pair: Pair, readable: bool) -> dict[str, Any]:
    comparison, spec = pair.comparison, pair.original.spec
    return {
        "object": "pair",
        **{name: getattr(comparison, name) for name in ("verdict", "similarity", "same_calls", "largest_difference")},
        "differences": [place._asdict() | {"after_characters": at} for place, at in comparison.differences.items()],
        **({"asked": spec.pooling or spec.sources} if readable else {}),
        "original": _side_line(pair.original, readable),
        "candidate": _side_line(pair.copy, readable),
    }


def _side_line(row: Request, readable: bool) -> dict[str, Any]:
    line = {
        name: getattr(row, name) for name in ("id", "status", "finish_reason", "prompt_tokens", "completion_tokens")
    }
    line |= {"model": row.model_name, "error": row.error and row.error.code, "valid_structured": is_valid(row)}
    if readable:
        line["answers"] = [
            {"text": one.text, "reasoning": one.reasoning, "calls": one.calls} for one in row.output or ()
        ]
    return line
