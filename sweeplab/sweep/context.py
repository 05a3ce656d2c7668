"""What a job that takes `context` is given."""

import contextlib
import functools
import json
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from sweeplab.sweep.cache import build_once
from sweeplab.sweep.checkpoints import Checkpoint, show_latest
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.ledger import Outcome
from sweeplab.sweep.publish import sync_tree
from sweeplab.sweep.rows import Row, Rows, stack, to_row, to_table
from sweeplab.sweep.sweep_file import plain_name

SHOWING_SECONDS = 2  # How often `status` learns a running trial's step.


class Attempt(NamedTuple):
    """One execution of a trial, as the worker hands it to each rank."""

    trial: str
    name: str
    params: str  # JSON
    parent_params: str = "{}"
    parent_artifacts: Path | None = None
    checkpoint: Checkpoint | None = None
    rendezvous: dict[str, str] | None = None  # Environment variables.


class Supervisor(Protocol):
    """A rank's line to its worker."""

    def stop_requested(self) -> bool: ...

    def barrier(self) -> None: ...

    def step_logged(self, row: Row) -> None:
        """Does not return if the trial is stopped early."""


class Context:
    """A trial's files, logged rows, checkpoints and stop flag. Rank 0's rows are the ones that are kept."""

    def __init__(self, folder: Folder, attempt: Attempt, rank: int, world_size: int, supervisor: Supervisor) -> None:
        self.trial_id, self.rank, self.world_size = attempt.trial, rank, world_size
        self.parent_artifacts = attempt.parent_artifacts
        self._folder, self._attempt, self._supervisor = folder, attempt, supervisor
        self._serial = attempt.checkpoint.serial if attempt.checkpoint else 0
        self._started, self._resumes = time.monotonic(), 0
        self._rows: dict[str, list[Row]] = {}
        self._tables: dict[str, pa.Table] = {}
        self._stopped, self._shown = False, self._started

    @functools.cached_property
    def parent_params(self) -> dict[str, Any]:
        """The parent trial's parameters, as nested dicts."""
        return dict(json.loads(self._attempt.parent_params))

    @functools.cached_property
    def artifacts(self) -> Path:
        """A folder for files that belong to the result. Later stages get it as `parent_artifacts`."""
        path = self._folder.artifacts(self.trial_id, self._attempt.name)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def shared(self, name: str, build: Callable[[Path], object]) -> Path:
        """A folder that all the sweep's trials share, which `build` fills the first time that one asks for it."""
        return build_once(self._folder.root / "cache" / plain_name(name), build)

    @property
    def should_stop(self) -> bool:
        """True once the trial is asked to stop: save a checkpoint, and return.

        After a rank has seen True, what the job returns is discarded and the trial stays unfinished.
        """
        self._stopped = self._stopped or self._supervisor.stop_requested()
        return self._stopped

    def log(self, table: str = "steps", /, **row: Any) -> None:
        """Add a row to `steps`, or to another table. Rows are published with the result."""
        if self.rank == 0 and row:
            if table not in self._rows:
                self._rows[plain_name(table)] = []
            self._rows[table].append(plain := to_row(row))
            if table == "steps" and (now := time.monotonic()) > self._shown + SHOWING_SECONDS:
                self._shown = now
                show_latest(self._folder, self.trial_id, plain)
            if table == "steps":
                self._supervisor.step_logged(plain)

    def logged(self, table: str = "steps") -> pa.Table:
        """The table's rows so far, those from before a checkpoint included. On rank 0 only."""
        return self._logged().get(table, pa.table({}))

    @functools.cached_property
    def last_checkpoint(self) -> Path | None:
        """The folder of the checkpoint to continue from, if there is one.

        Reading this also brings back the earlier attempt's artifacts, and its rows up to that checkpoint.
        """
        if (last := self._attempt.checkpoint) is None:
            return None
        self._started -= last.seconds
        self._resumes = last.resumes + 1
        if self.rank == 0:
            self._rows, self._tables = {}, last.tables(self._folder)
            if (earlier := self._folder.artifacts(self.trial_id, last.attempt)).exists():
                shutil.copytree(earlier, self.artifacts, symlinks=True, dirs_exist_ok=True)
        return last.state(self._folder)

    @contextlib.contextmanager
    def checkpoint(self, progress: float | None = None) -> Iterator[Path]:
        """An empty folder to save state in, which counts once every rank has left the block.

        `progress`, from 0 to 1, improves the estimate of the time left.
        """
        self._serial += 1
        checkpoint = Checkpoint(
            trial=self.trial_id,
            attempt=self._attempt.name,
            serial=self._serial,
            world_size=self.world_size,
            seconds=time.monotonic() - self._started,
            resumes=self._resumes,
            progress=progress,
        )
        state = checkpoint.state(self._folder)
        state.mkdir(parents=True, exist_ok=True)
        yield state
        sync_tree(state)
        self._sync_artifacts()
        self._supervisor.barrier()
        if self.rank == 0:
            checkpoint.seal(self._folder, self._logged())

    def _logged(self) -> dict[str, pa.Table]:
        for name, rows in self._rows.items():
            tables = [self._tables[name], to_table(rows)] if name in self._tables else [to_table(rows)]
            self._tables[name] = stack(tables)
        self._rows = {}
        return self._tables

    def _sync_artifacts(self) -> str | None:
        if "artifacts" not in vars(self):
            return None
        sync_tree(self.artifacts)
        return str(self.artifacts.relative_to(self._folder.root))

    def conclude(self, rows: Rows) -> Outcome | None:
        """For the worker, once the job has returned: its outcome, or None if it was told to stop."""
        if self._stopped:
            return None
        seconds, artifacts = time.monotonic() - self._started, self._sync_artifacts()
        return Outcome(self.trial_id, self._attempt.name, seconds, self._resumes, artifacts, None, rows, self._logged())
