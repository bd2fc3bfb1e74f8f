"""The engine's process, which loads the model and then steps it for its worker. It sleeps when it has no work.

It imports torch, and never Django.
"""

import gc
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from msgspec import msgpack

import engine
from engine.resources import stages
from engine.types import Delta, EngineRequest, PoolingRequest
from workers.ipc.messages import (
    HOLD_SECONDS,
    Abort,
    Add,
    Command,
    Crashed,
    Downloading,
    Load,
    Loaded,
    LoadFailed,
    LoadProgress,
    Pool,
    Report,
    RequestRejected,
    Stepped,
)
from workers.ipc.step_meter import PoolingMeter, StepMeter

PROGRESS_SECONDS = 0.5
QUIET_SECONDS = 1  # with no work, after which an engine that was woken for a request prepares for structured ones


class ReportBuffer:
    """Lets quick steps share a report, since each report wakes three processes on the cores that the engine is using.

    A choice's first and last tokens are never held back, and neither is a pooled result.
    """

    def __init__(self, send: Callable[[Stepped], None]) -> None:
        self._send = send
        self._deltas: list[Delta] = []
        self._seconds = 0.0

    def add(self, deltas: list[Delta], step_seconds: float) -> None:
        """Adds a step's deltas, and sends all that is held if any is urgent or another step would hold it too long."""
        self._deltas += deltas
        self._seconds += step_seconds
        urgent = any(delta.offset == 0 or delta.finish_reason for delta in deltas)
        if urgent or self._seconds + step_seconds > HOLD_SECONDS:  # the next step will likely take as long
            self.flush()

    def flush(self) -> None:
        """Sends a report, unless no step has run since the last one."""
        if self._deltas or self._seconds:
            self._send(Stepped(self._deltas))
            self._deltas, self._seconds = [], 0.0


class EngineLoop:
    """Runs one engine on the commands that come over a worker's socket."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._commands: msgpack.Decoder[Command] = msgpack.Decoder(Command)
        self._sending = threading.Lock()  # a download reports from several threads
        self._next_progress = 0.0

    def run(self) -> None:
        """Loads the model, and then repeats: take every waiting command, step, and report."""
        load = msgpack.decode(self._connection.recv_bytes(), type=Load)
        if load.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = load.gpu  # CUDA reads it when it is first used
        if (core := self._load(load.config)) is None:
            return
        meter = PoolingMeter(core) if isinstance(core, engine.PoolingEngine) else StepMeter(core)
        # Indexing the vocabulary holds up every request, so it is done ahead, unless a request is waiting for the load.
        unprepared = core.grammars if isinstance(core, engine.Engine) else None
        if unprepared and not load.is_awaited:
            unprepared.prepare()
        gc.freeze()  # or every full collection would walk all of torch, in the middle of a step
        followers = core.followers if isinstance(core, engine.Engine) else None
        self._send(Loaded(core.info, followers.pids if followers else []))
        if followers:  # this thread may be asleep, or waiting for a GPU that waits for the lost rank
            followers.lost.add_done_callback(lambda lost: self._report_loss(lost.result()))
        buffer = ReportBuffer(lambda report: self._send(meter.report(report.deltas)))
        while True:
            while not core.has_work or self._connection.poll():
                buffer.flush()  # what comes next is a sleep, or may be a long step
                if unprepared and not self._connection.poll(QUIET_SECONDS):
                    unprepared.prepare()
                    unprepared = None
                self._handle(core, self._commands.decode(self._connection.recv_bytes()))
            started = time.monotonic()
            try:
                deltas = core.step()
            except Exception as error:  # such as a CUDA fault, from which only a new process recovers
                self._send(Crashed(_describe(error)))
                raise
            meter.note(deltas, started, ended := time.monotonic())
            buffer.add(deltas, ended - started)

    def _load(self, config: engine.EngineConfig) -> "engine.Engine | engine.PoolingEngine | None":
        """Returns the loaded engine, or None once it has told the worker why loading failed."""
        stages.logger.addFilter(self._report_stage)
        stages.logger.setLevel(logging.INFO)
        stages.announce("starting the engine")
        try:
            return engine.open_engine(config, self._report_download)
        except (engine.LoadError, engine.InvalidConfig) as error:
            self._send(LoadFailed(_describe(error, expected=True)))
        except engine.RankLost as error:  # which is no fault of the model's
            self._report_loss(str(error))
        except Exception as error:
            traceback.print_exc()
            self._send(LoadFailed(_describe(error)))
        return None

    def _handle(self, core: "engine.Engine | engine.PoolingEngine", command: Command) -> None:
        match command:
            case Add():
                for request in command.requests():
                    self._add(core, request)
            case Pool(pooling_request):
                self._add(core, pooling_request)
            case Abort(request_id):
                core.abort(request_id)

    def _add(self, core: "engine.Engine | engine.PoolingEngine", request: EngineRequest | PoolingRequest) -> None:
        try:
            if isinstance(request, PoolingRequest) != isinstance(core, engine.PoolingEngine):
                core.info.require("embed" if isinstance(request, PoolingRequest) else "generate")
            core.add(request)  # type: ignore[arg-type]
        except engine.InvalidRequest as error:
            self._send(RequestRejected(request.id, error.message, error.param, error.code))

    def _report_loss(self, cause: str) -> None:
        with suppress(OSError):  # its worker has gone
            self._send(Crashed(cause.encode(errors="replace").decode()))

    def _report_stage(self, record: logging.LogRecord) -> bool:
        """Sends the worker a stage that the engine has logged. As a log filter, it keeps the line out of the log."""
        self._send(LoadProgress(record.getMessage()))
        return False

    def _report_download(self, done: int, total: int) -> None:
        if done >= total or time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + PROGRESS_SECONDS
            self._send(Downloading(int(done), int(total)))

    def _send(self, report: Report) -> None:
        with self._sending:
            self._connection.send_bytes(msgpack.encode(report))


def _describe(error: Exception, *, expected: bool = False) -> str:
    """Returns an error's text as valid UTF-8, with its type in front unless it is one that we expect."""
    text = str(error) if expected else f"{type(error).__name__}: {error}"
    return text.encode(errors="replace").decode()


def run_engine(fd: int) -> None:
    """Runs an engine for the worker at the other end of this socket, until that has gone."""
    with suppress(EOFError, ConnectionError):
        EngineLoop(Connection(fd)).run()


if __name__ == "__main__":
    run_engine(int(sys.argv[1]))
