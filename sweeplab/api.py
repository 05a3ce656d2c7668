"""The Python interface. The commands are a thin layer over it."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from sweeplab.cluster.backend import backend
from sweeplab.cluster.options import choose
from sweeplab.cluster.watcher import Watcher
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import LAUNCHED, Folder
from sweeplab.sweep.settings import read_text
from sweeplab.sweep.status import Status, status
from sweeplab.sweep.submission import Options, Source

if TYPE_CHECKING:
    import polars as pl

    from sweeplab.cluster.cost import Cost
    from sweeplab.cluster.planning import Request

StrPath: TypeAlias = str | os.PathLike[str]


class Sweep:
    """A sweep folder. Every call reads it afresh."""

    def __init__(self, folder: Folder, *, quiet: bool = False) -> None:
        self.folder, self._quiet = folder, quiet
        self.waited = False  # Whether the last submit or resume stayed until its trials had ended.

    def __repr__(self) -> str:
        return f"sweeplab.load({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self.folder.root

    @contextlib.contextmanager
    def _resumable(self) -> Iterator[None]:
        """Add to a Ctrl-C what the user can do next."""
        try:
            yield
        except KeyboardInterrupt as interruption:
            if self.folder.submissions():
                folder = self.folder.argument
                if Watcher(self.folder).survey().under_way():
                    interruption.add_note(f"The work goes on. To stop it: sweeplab cancel {folder}")
                interruption.add_note(f"Finished trials are kept. To run the rest: sweeplab resume {folder}")
            raise

    def status(self) -> Status:
        """The number of trials in each state, in all and by stage, and the causes of failures."""
        return status(Watcher(self.folder).survey())

    def results(
        self, stage: str | None = None, table: str = "results", *, sql: str | None = None, everything: bool = False
    ) -> "pl.DataFrame":
        """The rows of finished trials beside their parameters. `everything` adds those that left the grid."""
        from sweeplab.sweep.results import Results

        results = Results(self.folder, everything=everything)
        return results.table(stage, table) if sql is None else results.query(sql, stage, table)

    def wait(self) -> Status:
        """Show progress until no trial is under way."""
        from sweeplab.cluster.progress import Display

        with Display(self._quiet) as display, self._resumable():
            Watcher(self.folder).wait(display.show)
        return self.status()

    def cancel(self) -> list[str]:
        """Stop all work, and wait while trials save their checkpoints. Returns what could not be confirmed."""
        return Watcher(self.folder).cancel()

    def resume(
        self,
        *,
        on: str | None = None,
        site: StrPath | None = None,
        address: str | None = None,
        workers: int | None = None,
        wait: bool | None = None,
    ) -> "Sweep":
        """Submit all that is unfinished, with today's code. Options default to the last ones."""
        from sweeplab.cluster.planning import Request
        from sweeplab.sweep.code import USER
        from sweeplab.sweep.expansion import Expansion

        submissions, notes = self.folder.submissions(), []
        last = submissions[-1]
        source = last.source.seen_from(self.path)
        code = source.path.parent
        if not code.is_dir():
            code = self.folder.code / next(each.code for each in reversed(submissions) if each.work) / USER
            notes.append(f"{source.path.parent} is gone, so your jobs run from their last stored copy.")
        elif source.path.is_file() and read_text(source.path) != source.text:
            notes.append(f"{source.path} has been edited. To apply the edits, submit it instead of resuming.")
        trials = {name: self.folder.trials(stage.trials) for name, stage in last.stages.items()}
        options = choose(last.options, on, site, address, workers, wait)
        return self._submit(Request(Expansion(last.name, last.stages, trials), source, code, options), notes)

    def _submit(self, request: "Request", notes: list[str]) -> "Sweep":
        from sweeplab.cluster.progress import Display
        from sweeplab.cluster.submitting import publish_submission

        options, placing = request.options, backend(request.options.backend)
        placing.check_available()
        # ":" separates entries of the import path, and SLURM reads "%" and "\" in the paths of its logs.
        if unusable := re.search(r"[:\n]" if placing.FOREGROUND else r"[:\n%\\]", str(self.path)):
            raise BadInput(f"{self.path}: workers cannot use a path with {unusable[0]!r} in it. Choose another --dir.")
        watcher, next_tick = Watcher(self.folder), 0.0

        def tick() -> None:
            nonlocal next_tick
            if (started := time.monotonic()) >= next_tick:  # Watching may take a twentieth of a core.
                display.show(watcher.survey(fresh=False))
                next_tick = started + 20 * (time.monotonic() - started)

        with Display(self._quiet) as display, self._resumable():
            submission = publish_submission(watcher, request, display.say)
            if submission and submission.work:
                try:
                    for line in [*notes, submission.summary()]:
                        display.say(line)
                    placing.launch(self.folder, submission, tick)
                finally:
                    self.folder.mark(submission.number, LAUNCHED)
            else:
                display.say(" ".join([*notes, "Nothing to submit: every trial is done or under way."]))
            self.waited = options.wait or placing.FOREGROUND
            if self.waited:
                watcher.wait(display.show)
        return self


def load(path: StrPath, *, quiet: bool = False) -> Sweep:
    """Open a sweep folder."""
    return Sweep(Folder.open(path), quiet=quiet)


def _request(file: StrPath, dir: StrPath | None, options: Options) -> tuple[Folder, "Request"]:
    from sweeplab.cluster.planning import Request
    from sweeplab.sweep.expansion import expand

    path = Path(file).expanduser()
    text, sweep = read_text(path), expand(path)
    folder = Folder(path.parent / "sweeps" / re.sub(r"^\.|[^\w.-]", "_", sweep.name) if dir is None else dir)
    folder.check_usable()
    source = Source.of(path, text, folder.root)
    return folder, Request(sweep, source, source.path.parent, options)


def plan(
    file: StrPath,
    dir: StrPath | None = None,
    *,
    on: str = "slurm",
    site: StrPath | None = None,
    address: str | None = None,
    workers: int | None = None,
) -> "Cost":
    """What `submit` would run, and at what cost. Queues and writes nothing, and needs no SLURM."""
    from sweeplab.cluster.cost import cost
    from sweeplab.cluster.planning import Plan

    folder, request = _request(file, dir, choose(Options(), on, site, address, workers, wait=False))
    return cost(Plan(Watcher(folder), request))


def submit(
    file: StrPath,
    dir: StrPath | None = None,
    *,
    on: str = "local",
    site: StrPath | None = None,
    address: str | None = None,
    workers: int | None = None,
    wait: bool = False,
    quiet: bool = False,
) -> Sweep:
    """Run the trials of a sweep file that have no result and are not under way.

    The folder is `sweeps/NAME` beside the file, unless `dir` is given. This returns when the work is
    over; or at once if it went to SLURM, unless `wait`. Raises BadInput with nothing queued or written.
    """
    folder, request = _request(file, dir, choose(Options(), on, site, address, workers, wait))
    return Sweep(folder, quiet=quiet)._submit(request, [])
