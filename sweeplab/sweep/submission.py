"""The record of a submission: the sweep as it stood, and the work that was handed to workers."""

import os
import re
import socket
from pathlib import Path
from typing import Any, Self

import psutil
from pydantic import BaseModel, Field

from sweeplab.sweep.inputs import Input
from sweeplab.sweep.sweep_file import Asha, Resources

BACKENDS = {"local": "local", "slurm": "slurm.arrays", "ray": "ray.direct"}


class Record(BaseModel, defer_build=True):
    """Part of a JSON file in the sweep folder."""


class Process(Record):
    """Names a process, even after its id has been reused."""

    host: str
    pid: int
    started: float

    @staticmethod
    def _start_time(process: psutil.Process) -> float:
        # Linux counts from boot, and its idea of when that was moves whenever the clock is set.
        return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(host=socket.gethostname(), pid=pid, started=cls._start_time(psutil.Process(pid)))

    def alive(self) -> bool | None:
        """None for a process on another machine, where we cannot look."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            return abs(self._start_time(process) - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class Stage(Record):
    job: str
    job_version: int
    after: str | None
    resources: Resources
    keep_going: bool
    asha: Asha | None
    distributed: bool
    elastic: bool
    imports: list[str]  # The functions that its parameters name.
    typical_seconds: float | None
    preload: str | None
    varied: list[str]  # The columns that its grid and arms set.
    inputs: dict[str, Input]  # By path, as written in the sweep file.
    trials: str = ""  # The name of its table under trials/, once stored.


class Work(Record):
    """The part of a stage that one submission runs."""

    trials: str = ""  # The name of its table under trials/, once stored.
    count: int
    resources: Resources  # The stage's, but raised where trials have run out.
    scouts: int = 0  # If so many trials at its head all fail alike, the rest are not started.
    workers: int
    slots: int  # Trials that each worker runs at once.
    minutes: int | None = None  # The time limit of each worker.
    waits_for: list[str] = Field(default_factory=list)  # Stages of this submission that run its trials' parents.
    waits_for_workers: list[str] = Field(default_factory=list)  # The backend's names of earlier workers that do.
    bundles: list[dict[str, float]] = Field(default_factory=list)  # What each worker asks of Ray, node by node.

    @property
    def at_once(self) -> int:
        return self.workers * self.slots


class Options(Record):
    """How a submission was asked for, which is what `resume` repeats."""

    on: str = "local"
    site_file: Path | None = None
    site: dict[str, Any] = Field(default_factory=dict)
    address: str | None = None  # Of the user's own Ray cluster.
    in_allocation: bool = False  # Whether Ray is started inside a SLURM job.
    workers: int | None = None
    wait: bool = False

    @property
    def backend(self) -> str:
        """Its module under sweeplab.cluster."""
        return "ray.allocated" if self.in_allocation else BACKENDS[self.on]


class Source(Record):
    """The sweep file."""

    path: Path
    from_folder: Path  # The same, relative to the sweep folder.
    text: str

    @classmethod
    def of(cls, path: Path, text: str, folder: Path) -> Self:
        path = path.absolute().parent.resolve() / path.name
        return cls(path=path, from_folder=Path(os.path.relpath(path, folder)), text=text)

    def seen_from(self, folder: Path) -> Self:
        """Where the file is today, given that a project may have been moved with its sweep folder."""
        moved = Path(os.path.normpath(folder / self.from_folder))
        return self.of(moved if moved.is_file() else self.path, self.text, folder)


class Submission(Record):
    number: int
    token: str  # Tells its SLURM jobs from those of other sweeps.
    name: str
    folder: Path
    source: Source
    code: str
    options: Options
    submitter: Process
    stages: dict[str, Stage]
    work: dict[str, Work]
    allocation: Work | None = None  # The one SLURM job in which all the workers run, if they share one.

    def job_name(self, stage: str) -> str:
        return re.sub(r"[^\w.-]", "_", f"{self.name[:40]}-{self.number}-{stage}-{self.token}")

    def summary(self) -> str:
        stages = (f"{work.count:,} of {name} ({work.at_once} at a time)" for name, work in self.work.items())
        return f"Submission {self.number}, on {self.options.on}. Trials to run: {', '.join(stages)}."
