"""The process in which a job's function runs, one for each rank."""

import contextlib
import enum
import faulthandler
import fcntl
import json
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from sweeplab.cluster import memory
from sweeplab.cluster.signals import restore_stop_signals
from sweeplab.sweep import logs
from sweeplab.sweep.context import Attempt, Context
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.inputs import locate
from sweeplab.sweep.job import Job, import_job
from sweeplab.sweep.ledger import Outcome
from sweeplab.sweep.rows import Row, to_rows
from sweeplab.sweep.submission import Stage

BATCH_SECONDS = 0.02  # After this long, a rank begins no more of the attempts that it was sent together.


class Event(enum.IntEnum):
    """What a rank tells its worker."""

    LISTENING = enum.auto()  # The job reads its stop flag, so it is worth waiting for.
    AT_BARRIER = enum.auto()
    AT_RUNG = enum.auto()
    RETURNED = enum.auto()
    GAVE_UP = enum.auto()  # As it was told to. This ends the trial, whatever the other ranks are doing.
    FAILED = enum.auto()


class Order(enum.IntEnum):
    """What a worker tells a rank during an attempt."""

    STOP = enum.auto()
    LEAVE_BARRIER = enum.auto()
    GO_ON = enum.auto()
    GIVE_UP = enum.auto()


@dataclass
class Report:
    batch: str  # The name of its first attempt.
    rank: int
    event: Event
    outcome: Outcome | None = None  # With RETURNED and GAVE_UP. None if the job stopped when it was asked to.
    more: bool = False  # With RETURNED: the rank goes on to the batch's next attempt.
    error: tuple[str, str | None] = ("", None)  # With FAILED: the cause, and the resource that ran out.
    rung: tuple[int, float] = (0, 0.0)  # With AT_RUNG: its step, and the metric there.


class StoppedEarly(BaseException):
    """Raised in a job by `context.log`, when ASHA has ended the trial."""


@dataclass(frozen=True)
class RankSetup:
    root: Path
    stage: Stage
    directory: Path  # Of the sweep file.
    rank: int
    log: Path
    environment: dict[str, str]


class _Rank:
    def __init__(self, connection: Connection, setup: RankSetup) -> None:
        self._connection, self._setup, self._folder = connection, setup, Folder(setup.root)
        self._job: Job | None = None
        self._directory = str(setup.directory if setup.directory.is_dir() else setup.root)
        self._batch, self._rung = "", 0
        self._context: Context
        self._listening = self._stop = self._gave_up = False

    def _report(self, event: Event, **details: Any) -> None:
        if self._gave_up:  # The job is on its way out, and what the worker sends now is for the next trial.
            raise StoppedEarly
        self._connection.send(Report(self._batch, self._setup.rank, event, **details))

    def stop_requested(self) -> bool:
        if not self._listening:
            self._listening = True
            self._report(Event.LISTENING)
        if not self._gave_up and self._connection.poll():
            self._stop |= self._connection.recv() is Order.STOP
        return self._stop

    def _await(self, *answers: Order) -> Order:
        while (order := self._connection.recv()) not in answers:
            self._stop |= order is Order.STOP
        return Order(order)

    def barrier(self) -> None:
        self._report(Event.AT_BARRIER)
        self._await(Order.LEAVE_BARRIER)

    def step_logged(self, row: Row) -> None:
        if not (asha := self._setup.stage.asha):
            return
        step, value = row.get("step"), row.get(asha.metric)
        if isinstance(step, int | float) and isinstance(value, int | float) and asha.rung(step) > self._rung:
            self._rung = asha.rung(step)
            self._report(Event.AT_RUNG, rung=(self._rung, float(value)))
            if self._await(Order.GO_ON, Order.GIVE_UP) is Order.GIVE_UP:
                # Reported before the job unwinds, since on its way out it may wait for the other ranks.
                if outcome := self._context.conclude(to_rows(None)):
                    outcome.stopped_step = int(step)
                self._report(Event.GAVE_UP, outcome=outcome)
                self._gave_up = True
                raise StoppedEarly

    def _verified(self, written: Path) -> str:
        path = locate(written, self._setup.directory)
        self._setup.stage.inputs[str(written)].verify(path)
        return str(path)

    def _arguments(self, job: Job, attempt: Attempt) -> dict[str, Any]:
        arguments = job.parameters.arguments(attempt.params)
        if self._setup.stage.inputs:
            return job.parameters.arguments(json.dumps(job.parameters.stored(arguments, self._verified)))
        return arguments

    def _call(self, attempt: Attempt) -> Outcome | None:
        setup = self._setup
        if attempt.rendezvous:
            os.environ.update(attempt.rendezvous)
        os.chdir(self._directory)
        job = self._job = self._job or import_job(setup.stage.job)
        arguments = self._arguments(job, attempt)
        context = self._context = Context(self._folder, attempt, setup.rank, setup.stage.resources.world_size, self)
        if job.parameters.takes_context:
            arguments["context"] = context
        returned = job.function(**arguments)
        return context.conclude(to_rows(returned if setup.rank == 0 else None))

    def _run(self, attempt: Attempt) -> Report:
        self._listening, self._gave_up, self._rung = False, False, 0
        try:
            os.write(1, logs.header(attempt.trial, attempt.name, self._setup.rank))
            report = Report(self._batch, self._setup.rank, Event.RETURNED, self._call(attempt))
        except BaseException as error:  # sys.exit too: a trial that exits has no result.
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals is globals():
                frames = frames.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames))
            exhausted = "memory" if isinstance(error, MemoryError) else None
            report = Report(self._batch, self._setup.rank, Event.FAILED, error=(text, exhausted))
        if self._gave_up:  # The worker has its outcome already, however the job went on from there.
            print("ASHA stopped this trial.")
            report = Report(self._batch, self._setup.rank, Event.RETURNED)
        with contextlib.suppress(OSError, ValueError):  # A full disk, or a stream that the job closed.
            sys.stdout.flush()
            sys.stderr.write(report.error[0])
            sys.stderr.flush()
        return report

    def run(self, batch: list[Attempt]) -> None:
        self._batch, deadline = batch[0].name, time.monotonic() + BATCH_SECONDS
        for attempt in batch:
            report = self._run(attempt)
            report.more = attempt is not batch[-1] and report.outcome is not None and time.monotonic() < deadline
            self._connection.send_bytes(pickle.dumps(report))
            if not report.more:
                return


def _die_with_worker() -> None:
    """Have the kernel kill our process group when the worker's pipe closes. A thread could not, in a hung trial."""
    worker = multiprocessing.parent_process()
    assert worker is not None
    fcntl.fcntl(worker.sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(worker.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(worker.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not worker.is_alive():
        os._exit(1)


def serve(connection: Connection, setup: RankSetup) -> None:
    """Run the attempts that the worker sends, until it hangs up."""
    os.setpgid(0, 0)  # So that whatever the job starts can be ended with it.
    _die_with_worker()
    memory.offer_to_kernel()
    with setup.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    faulthandler.enable()

    # From here on, things are as in a script that the user ran.
    os.register_at_fork(after_in_child=restore_stop_signals)
    multiprocessing.set_start_method(None, force=True)
    os.environ.pop("PYTHONSAFEPATH", None)
    os.environ.update(setup.environment)
    sys.path.insert(0, os.environ["SWEEPLAB_USER_CODE"])
    del sys.argv[1:]

    rank = _Rank(connection, setup)
    while True:
        try:
            message = connection.recv()
        except (EOFError, ConnectionResetError):
            return
        if isinstance(message, list):
            rank.run(message)
