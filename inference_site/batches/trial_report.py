"""Compares each row of a trial with its original, a few at a time, and sums up the pairs."""

import heapq
import json
from collections.abc import Iterator
from typing import NamedTuple

from engine.types import StructuredOutputsParams
from inference_site.batches.models import Batch
from inference_site.batches.results import row_pages
from inference_site.batches.trial import NOT_REPLAYED, Report, Side, Tokens
from inference_site.jobs.differences import Comparison, Verdict, compare
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceOutput

FURTHEST = 100
ORIGINALS_AT_ONCE = 20  # their sizes aren't known until they are read


class Pair(NamedTuple):
    """A stored request and its copy."""

    original: Request
    copy: Request
    comparison: Comparison


def with_originals(copies: list[Request]) -> Iterator[Pair]:
    """Yields those that the candidate has answered or failed, and whose originals are still stored."""
    run = [copy for copy in copies if copy.status == Status.COMPLETED or (copy.error and not _is_left_out(copy))]
    for start in range(0, len(run), ORIGINALS_AT_ONCE):
        some = run[start : start + ORIGINALS_AT_ONCE]
        originals = Request.objects.filter(erased=False).defer("body", "inputs").in_bulk([c.custom_id for c in some])
        for copy in some:
            if original := originals.get(copy.custom_id):
                yield Pair(original, copy, compare(original, copy))


def write_report(batch: Batch) -> Iterator[None]:
    """Stores a trial's report and ends its batch, yielding between steps. Every row must have ended."""
    report = Report()
    distances: list[tuple[float, int, str]] = []
    for page in row_pages(batch):
        for pair in with_originals(page):
            _add(report, pair)
            if pair.comparison.verdict == Verdict.DIFFERENT:
                distances.append((-_distance(pair.comparison), pair.copy.line or 0, pair.copy.pk))
        distances = heapq.nsmallest(FURTHEST, distances)
        yield
    report.left_out, report.furthest = batch.total - report.pairs, [pk for _, _, pk in distances]
    Batch.objects.filter(pk=batch.pk, finished_at=None).update(report=report)
    batch.finish(batch.outcome(), None, None)


def is_valid(row: Request) -> bool | None:
    """Tells whether an answer has the structure that was asked for. Returns None if none was."""
    if row.spec is None or (structure := row.spec.params.structured_outputs) is None:
        return None
    return row.status == Status.COMPLETED and all(_is_whole(choice, structure) for choice in row.output or ())


def _is_whole(choice: ChoiceOutput, structure: StructuredOutputsParams) -> bool:
    """Tells whether a choice reached its grammar's end. The grammar allows nothing else, but an answer can be cut."""
    if choice.finish_reason != "stop":
        return False
    if choice.calls:
        return True
    if structure.choice:
        return choice.text in structure.choice
    if not (structure.json or structure.json_object):
        return choice.stop_reason is None
    try:
        json.loads(choice.text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_left_out(copy: Request) -> bool:
    return copy.error.code == NOT_REPLAYED


def _add(report: Report, pair: Pair) -> None:
    original, copy, comparison = pair
    answered = comparison.verdict in (Verdict.IDENTICAL, Verdict.DIFFERENT)
    report.pairs += 1
    report.answered += answered
    report.identical += comparison.verdict == Verdict.IDENTICAL
    report.structured += is_valid(original) is not None
    report.with_calls += any(choice.calls for row in (original, copy) for choice in row.output or ())
    report.same_calls += bool(comparison.same_calls)
    report.models[original.model_name] = report.models.get(original.model_name, 0) + 1
    if copy.error:
        count, first = report.errors.get(copy.error.code, (0, copy.pk))
        report.errors[copy.error.code] = count + 1, first
    for side, row in ((report.original, original), (report.candidate, copy)):
        side.errors += row.status == Status.FAILED
        side.valid += bool(is_valid(row))
        if answered:
            _add_lengths(side, row)


def _add_lengths(side: Side, row: Request) -> None:
    side.cut_off += any(choice.finish_reason == "length" for choice in row.output or ())
    side.longest = max(side.longest, row.completion_tokens)
    tokens = side.tokens.setdefault(row.model_name, Tokens())
    tokens.prompt += row.prompt_tokens
    tokens.cached += row.cached_tokens
    tokens.completion += row.completion_tokens


def _distance(comparison: Comparison) -> float:
    """Returns how far apart two answers are. Other calls count for more than other words."""
    if comparison.similarity is None:
        return 2 if comparison.largest_difference is None else comparison.largest_difference
    return 1 - comparison.similarity + (comparison.same_calls is False)
