"""The engine of a pooled model: add requests, abort them, and step. Every request that is added gets one delta."""

from dataclasses import dataclass

import numpy as np

from engine.checkpoints.hub import Progress
from engine.loader.pooling_model import PoolingModel
from engine.loader.pooling_startup import load_pooling_model
from engine.models.encoders.parts import PackedBatch
from engine.scheduling.packing import PackedStep, Piece, PoolingJob, PoolingScheduler
from engine.types.errors import InvalidRequest
from engine.types.messages import Delta, FinishReason
from engine.types.pooling import PoolingParams, PoolingRequest

NOT_FINITE = "The model computed a value that is not finite. Its weights may be damaged, or need dtype float32."


@dataclass(frozen=True, kw_only=True)
class Unfinished:
    """A request in the engine, with the rows that its steps have given so far."""

    job: PoolingJob
    inputs: PackedBatch
    params: PoolingParams
    pairs: tuple[tuple[int, int], ...]
    rows: list[np.ndarray]


class PoolingEngine:
    """A loaded embedder, reranker or classifier. It is for one thread at a time."""

    def __init__(self, model: PoolingModel, on_progress: Progress | None = None) -> None:
        self._runner, self.info = load_pooling_model(model, on_progress)
        self.reset()

    def reset(self) -> None:
        """Forgets every request, without its delta."""
        budget, stages = self._runner.token_budget, self._runner.stages
        self._scheduler = PoolingScheduler(token_budget=budget, max_inputs=self.info.max_num_seqs, stages=stages)
        self._unfinished: dict[str, Unfinished] = {}
        self._deltas: list[Delta] = []
        self.last_step: PackedStep | None = None  # for statistics

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished or self._deltas)

    @property
    def load(self) -> tuple[int, int]:
        """How many requests have begun, and how many haven't."""
        begun = sum(bool(one.rows) for one in self._unfinished.values())
        return begun, len(self._unfinished) - begun

    def add(self, request: PoolingRequest) -> None:
        """Adds a request, or raises `InvalidRequest` and adds nothing."""
        params, given = self.info.resolve_pooling(request.inputs, request.params), request.inputs
        if request.id in self._unfinished:
            raise InvalidRequest(f"The request id {request.id} is in use.", "id")
        lengths = np.array(given.lengths, np.int32)
        inputs = PackedBatch.of(
            np.frombuffer(given.token_ids, np.int32),
            np.frombuffer(given.type_ids or bytes(given.tokens), np.uint8),
            lengths,
            np.array(given.skipped, np.int32) if given.skipped else np.zeros_like(lengths),
        )
        self._check(inputs, given.pairs)
        job = PoolingJob(request.id, given.lengths, request.owner, request.priority, request.low_priority)
        self._unfinished[job.id] = Unfinished(job=job, inputs=inputs, params=params, pairs=given.pairs, rows=[])
        self._scheduler.add(job)

    def abort(self, request_id: str) -> None:
        """Ends a request, unless it has ended already. Its delta comes from the next step."""
        if request_id in self._unfinished:
            self._end(request_id, "abort")

    def step(self) -> list[Delta]:
        """Runs one step, and returns the deltas of the requests that have ended."""
        self.last_step = step = self._scheduler.schedule()
        if step and (rows := self._runner.run(self._batch(step.pieces), step.stages)) is not None:
            for job, first, end in step.pieces:
                self._unfinished[job.id].rows.append(rows[: end - first])
                rows = rows[end - first :]
                if end == len(job.lengths):
                    self._finish(self._unfinished[job.id])
        deltas, self._deltas = self._deltas, []
        return deltas

    def _check(self, inputs: PackedBatch, pairs: tuple[tuple[int, int], ...]) -> None:
        """Refuses inputs that would make a kernel read outside its tables."""
        ids, lengths, skipped, window = inputs.token_ids, inputs.lengths, inputs.skipped, self.info.max_model_len
        if not (
            len(ids) == len(inputs.type_ids) == inputs.bounds[-1]
            and len(skipped) == len(lengths) > 0
            and ((skipped >= 0) & (skipped < lengths) & (lengths <= window)).all()
            and all(0 <= index < len(lengths) for pair in pairs for index in pair)
        ):
            raise InvalidRequest(f"Each input must have 1 to {window} tokens, as its lengths say.", "input")
        self.info.check_ids("input", (int(ids.min()), int(ids.max())))

    def _batch(self, pieces: list[Piece]) -> PackedBatch:
        parts = []
        for job, first, end in pieces:
            own, rows = self._unfinished[job.id].inputs, slice(job.starts[first], job.starts[end])
            parts.append((own.token_ids[rows], own.type_ids[rows], own.lengths[first:end], own.skipped[first:end]))
        return PackedBatch.of(*map(np.concatenate, zip(*parts, strict=True)))

    def _finish(self, request: Unfinished) -> None:
        if not np.isfinite(rows := np.concatenate(request.rows)).all():
            self._end(request.job.id, "error", error=NOT_FINITE)
        else:
            result = self._runner.pooler.finish(rows, request.params, request.pairs)
            self._end(request.job.id, "stop", pooled=result.astype("<f4", copy=False).tobytes())

    def _end(self, request_id: str, reason: FinishReason, pooled: bytes = b"", error: str | None = None) -> None:
        self._scheduler.remove(self._unfinished.pop(request_id).job)
        self._deltas.append(Delta(request_id, 0, 0, (), "", finish_reason=reason, pooled=pooled, error=error))
