"""The rank processes of one trial on this node, as their worker sees them."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import select
import signal
import sys
import time
import types
from collections.abc import Container
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Protocol, TypeAlias

from sweeplab.cluster import memory
from sweeplab.cluster.rank import Event, Order, RankSetup, Report, serve
from sweeplab.sweep.context import Attempt
from sweeplab.sweep.settings import megabytes
from sweeplab.sweep.submission import Stage

Waitable: TypeAlias = Connection | int

EXIT_SECONDS = 5  # For a rank that has finished, to run its finalizers.
WEIGHING_SECONDS = 0.5
_THREAD_LIMITS = (*(f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR")), "POLARS_MAX_THREADS")
_forks = multiprocessing.get_context("forkserver")


class Ranks(Protocol):
    """A trial's ranks on one node, this one or another."""

    def start(self, batch: list[Attempt]) -> None: ...

    def order(self, order: Order) -> None: ...

    def end(self, at_once: bool) -> None:
        """End the processes. The next attempt gets fresh ones."""

    def waitables(self) -> list[Waitable]: ...

    def reports(self, ready: Container[object]) -> list[Report]: ...


def warm_up(stage: Stage, user_code: Path) -> None:
    """Start the template that ranks are forked from, with all that libraries read when they are imported."""
    threads = max(1, stage.resources.cpus_per_node // stage.resources.ranks_per_node)
    os.environ.update(dict.fromkeys(_THREAD_LIMITS, str(threads)))
    os.environ.update(
        SWEEPLAB_PRELOAD=stage.preload or "",
        SWEEPLAB_USER_CODE=str(user_code),
        SWEEPLAB_GPUS=str(stage.resources.whole_gpus),
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # Asking for CUDA in the usual way would ruin it for every fork.
    )
    sys.modules["__main__"] = types.ModuleType("__main__")  # Or each rank would import it again.
    _forks.set_forkserver_preload(["sweeplab.cluster.template"])
    multiprocessing.forkserver.ensure_running()


def _kill(process: BaseProcess) -> None:
    assert process.pid is not None
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()  # In case it had not yet made its process group.
    process.join()


def _cause_of_death(process: BaseProcess, kernel_kills_before: int) -> tuple[str, str | None]:
    """The error, and the resource that ran out."""
    process.join(EXIT_SECONDS)
    code = process.exitcode
    if code is None or code >= 0:
        return f"The process exited with status {code} before the job returned.", None
    if code == -signal.SIGKILL and memory.kernel_kills() > kernel_kills_before:
        return "The trial ran out of memory, and the kernel killed it.", "memory"
    return f"The process was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)}).", None


class LocalRanks:
    def __init__(self, setups: list[RankSetup]) -> None:
        self._setups = setups
        self._live: dict[int, tuple[BaseProcess, Connection]] = {}
        self._batch = ""
        self._memory = setups[0].stage.resources.memory

    def _fork(self, setup: RankSetup) -> tuple[BaseProcess, Connection]:
        ours, theirs = _forks.Pipe()
        with theirs:
            process = _forks.Process(target=serve, args=(theirs, setup))
            process.start()
        return process, ours

    def start(self, batch: list[Attempt]) -> None:
        self._batch = batch[0].name
        try:
            for _, connection in self._live.values():
                connection.send(batch)
        except OSError:  # It died between trials, which is not this trial's failure.
            self.end(at_once=True)
        if not self._live:
            self._kernel_kills, self._next_weighing = memory.kernel_kills(), time.monotonic() + WEIGHING_SECONDS
            self._live = {setup.rank: self._fork(setup) for setup in self._setups}
            self.order(batch)

    def order(self, order: Order | list[Attempt]) -> None:
        for _, connection in self._live.values():
            with contextlib.suppress(OSError):  # A death shows in the reports.
                connection.send(order)

    def end(self, at_once: bool) -> None:
        for _, connection in () if at_once else self._live.values():
            connection.close()
        for process, connection in self._live.values():
            process.join(0 if at_once else EXIT_SECONDS)
            _kill(process)
            process.close()
            connection.close()
        self._live = {}

    def waitables(self) -> list[Waitable]:
        # The sentinel too, since a process that the job forked can keep the connection open.
        return [each for process, connection in self._live.values() for each in (connection, process.sentinel)]

    def _failure(self, rank: int, error: str, exhausted: str | None) -> Report:
        return Report(self._batch, rank, Event.FAILED, error=(error, exhausted))

    def _overweight(self) -> bool:
        """Checked here because SLURM's limit is the whole job's, which other trials and the worker share."""
        if not (self._memory and self._live) or (started := time.monotonic()) < self._next_weighing:
            return False
        spent = time.thread_time()
        over = memory.exceeds([process.pid or 0 for process, _ in self._live.values()], megabytes(self._memory))
        self._next_weighing = started + max(WEIGHING_SECONDS, 100 * (time.thread_time() - spent))
        return over

    def reports(self, ready: Container[object]) -> list[Report]:
        reports: list[Report] = []
        for rank, (process, connection) in list(self._live.items()):
            if connection not in ready and process.sentinel not in ready:
                continue
            (unread := select.poll()).register(connection, select.POLLIN)
            with contextlib.suppress(EOFError, OSError):
                while unread.poll(0):
                    reports.append(connection.recv())
                if process.sentinel not in ready:
                    continue
            reports.append(self._failure(rank, *_cause_of_death(process, self._kernel_kills)))
            _kill(process)
            del self._live[rank]
        if self._overweight():
            error = f"The trial ran out of memory: it held more than its resources.memory of {self._memory}."
            reports.append(self._failure(min(self._live), error, "memory"))
        return reports
