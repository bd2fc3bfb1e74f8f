"""Finds out what each model needs of this node, for the planner. It reads configs in child processes, and no weights.

Models that come together are reported together, so that they divide the memory. One with a problem is tried again.
"""

import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Thread, Timer

import msgspec
from msgspec.structs import asdict

from engine.resources import DeviceMemory
from engine.types import MemoryNeeds
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import CHECK_SECONDS, UNMEASURED
from inference_site.registry.sizings import Sizing
from workers.devices.node_report import NodeReport
from workers.node.sizing_process import SizingAnswer, SizingJob
from workers.process.children import Backoff, child_environment, describe_exit, python

TOGETHER_SECONDS = 30  # for which the models that have been sized wait for the others that came with them
RETRY_SECONDS = 30  # after a problem, since each try takes the cores from models that work
LONGEST_BACKOFF_SECONDS = 600
PROCESSES = 4
NOTHING = MemoryNeeds(least_bytes=0, modest_bytes=0, whole_bytes=0, gpu_limit_bytes=0)


@dataclass
class _Attempts:
    """The tries to size and load one model, as it was last saved."""

    key: str
    saved: str
    is_due: bool = True  # once the backoff allows
    backoff: Backoff = field(default_factory=lambda: Backoff(LONGEST_BACKOFF_SECONDS))


class Sizer:
    """One node's sizings. Only the node's main thread calls it, and `on_answer` is called from others."""

    def __init__(self, node: str, on_answer: Callable[[], None]) -> None:
        self.sizings: dict[int, Sizing] = {}
        self._node, self._on_answer = node, on_answer
        self._attempts: dict[int, _Attempts] = {}
        self._answers: SimpleQueue[list[tuple[int, _Attempts, SizingAnswer | None]]] = SimpleQueue()
        self._threads: list[Thread] = []
        self._kinds: set[str] = set()

    def update(self, models: Iterable[ServedModel], report: NodeReport) -> None:
        """Takes in the answers that have come, and starts to size those of these models that are due."""
        by_id = {model.pk: model for model in models}
        if (kinds := {memory.kind for memory in report.memories}) != self._kinds:
            self._kinds, self._attempts, self.sizings = kinds, {}, {}
        self.sizings = {pk: sizing for pk, sizing in self.sizings.items() if pk in by_id}
        self._attempts = {pk: self._attempts_of(model) for pk, model in by_id.items()}
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < PROCESSES:
            self._ask([by_id[pk] for pk, one in self._attempts.items() if one.is_due and one.backoff.due], report)
        while not self._answers.empty():
            for pk, attempts, answer in self._answers.get():
                self._note(pk, attempts, answer)

    def blame(self, model_id: int, error: str) -> None:
        """Records that a model failed to load here, so that the planner looks elsewhere until it is tried again."""
        if attempts := self._attempts.get(model_id):
            self._note(model_id, attempts, SizingAnswer(problem=error))

    def note_loaded(self, model_id: int) -> None:
        """Ends a run of failures, unless another replica of the model has just added to it."""
        if (attempts := self._attempts.get(model_id)) and not attempts.is_due:
            attempts.backoff.note_exit(healthy=True)

    def _attempts_of(self, model: ServedModel) -> _Attempts:
        key, saved, known = model.sizing_key, model.updated_at.isoformat(), self._attempts.get(model.pk)
        return known if known and (known.key, known.saved) == (key, saved) else _Attempts(key, saved)

    def _note(self, pk: int, attempts: _Attempts, answer: SizingAnswer | None) -> None:
        if self._attempts.get(pk) is not attempts:  # it has been changed since
            return
        if answer:
            self.sizings = self.sizings | {pk: Sizing(key=attempts.key, saved=attempts.saved, **asdict(answer))}
        if answer is None or answer.problem:
            attempts.is_due = True
            attempts.backoff.note_exit(healthy=False, at_least_seconds=RETRY_SECONDS if answer else 0)

    def _ask(self, models: list[ServedModel], report: NodeReport) -> None:
        jobs = []
        for model in sorted(models, key=lambda model: not Path(model.source).is_absolute()):  # the hub may be slow
            (attempts := self._attempts[model.pk]).is_due = False
            if isinstance(job := self._job(model, report), SizingJob):
                jobs.append((model.pk, attempts, job))
            else:
                self._note(model.pk, attempts, job)
        if jobs:
            self._threads.append(thread := Thread(target=self._run, args=[jobs], name="sizer", daemon=True))
            thread.start()

    def _job(self, model: ServedModel, report: NodeReport) -> SizingJob | SizingAnswer:
        """Returns what to ask of a model, or the answer if that doesn't depend on its files."""
        config, (ram, *gpus) = model.engine_config(), report.memories
        if refusal := report.refusal(config):
            return SizingAnswer(problem=refusal)
        memories = gpus if gpus and config.device != "cpu" else [ram]
        if memories[0].uuid == UNMEASURED:
            return SizingAnswer({memories[0].kind: NOTHING})
        others = list(Replica.objects.filter(node=self._node).live().exclude(model=model).defer("log", "info"))
        held = {one: sum(other.share_bytes for other in others if one.uuid in other.devices) for one in memories}
        left = {one: max(one.usable_bytes - held[one], 0) for one in memories}
        devices = {
            one.kind: DeviceMemory(total_bytes=one.total_bytes, free_bytes=left[one], is_gpu=bool(one.uuid))
            for one in sorted(memories, key=left.__getitem__)
        }
        return SizingJob(config, devices)

    def _run(self, jobs: list[tuple[int, _Attempts, SizingJob]]) -> None:
        """Sizes models in one process, and hands the answers to the main thread. Those with none are asked again."""
        held, deadline, answers = [], time.monotonic() + TOGETHER_SECONDS, size_in_child([job for *_, job in jobs])
        for index, (pk, attempts, _) in enumerate(jobs, start=1):
            held.append((pk, attempts, next(answers, None)))
            if index == len(jobs) or time.monotonic() >= deadline:
                self._answers.put(held)
                self._on_answer()
                held = []
        next(answers, None)  # which waits for the process


def size_in_child(jobs: Sequence[SizingJob]) -> Iterator[SizingAnswer]:
    """Yields the answers in order. If the process dies or hangs, the last is a problem, and the rest are missing."""
    command, pipe = python("workers.node.sizing_process"), subprocess.PIPE
    try:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=child_environment())
    except OSError as error:
        yield SizingAnswer(problem=f"No process could be started to size it: {error}")
        return
    with process:
        assert process.stdin and process.stdout
        with suppress(OSError), process.stdin:
            process.stdin.write(msgspec.json.encode(jobs))
        for _ in jobs:
            timer, began = Timer(CHECK_SECONDS, process.kill), time.monotonic()
            timer.daemon = True
            timer.start()
            line = process.stdout.readline()
            timer.cancel()
            if line.endswith(b"\n"):
                yield msgspec.json.decode(line, type=SizingAnswer)
                continue
            slow = f"Reading its config took more than {CHECK_SECONDS} seconds. Can the node reach the hub?"
            died = f"The process that read its config {describe_exit(process.wait())}. The node's log says why."
            yield SizingAnswer(problem=slow if time.monotonic() - began >= CHECK_SECONDS else died)
            return
