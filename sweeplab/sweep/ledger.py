"""The outcomes of attempts, as a numbered series of Parquet parts.

A part takes the lowest free number above those already there, so numbers order parts by when they became
visible, with no clock. A trial's result is the one in its lowest part: no later attempt can displace it.
"""

import itertools
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from sweeplab.sweep.folder import Folder, numbered
from sweeplab.sweep.publish import Damaged, open_parquet, parquet_bytes, publish, publish_first
from sweeplab.sweep.rows import Row, Rows, stack, to_table

_BOOKKEEPING = pa.schema(
    [
        ("trial_id", pa.string()),
        ("trial_attempt", pa.string()),
        ("trial_submission", pa.int64()),
        ("trial_code", pa.string()),
        ("trial_seconds", pa.float64()),
        ("trial_resumes", pa.int64()),
        ("trial_artifacts", pa.string()),
        ("trial_error", pa.string()),
        ("trial_exhausted", pa.string()),
        ("trial_stopped_step", pa.int64()),
    ]
)
_TABLE_KEY = "sweeplab.table."  # In a part's metadata, before the name of a table that goes with it.
_STRUCK = ".damaged"  # Beside a part that is out of use.


@dataclass(slots=True)
class Outcome:
    """How an attempt ended: with rows, or with an error."""

    trial: str
    attempt: str
    seconds: float = 0.0  # Including the work that its checkpoint carried over.
    resumes: int = 0
    artifacts: str | None = None  # Relative to the sweep folder.
    error: str | None = None
    rows: Rows = field(default_factory=lambda: [Row()])
    tables: dict[str, pa.Table] = field(default_factory=dict)
    exhausted: str | None = None  # With an error: "memory" or "time", to which the worker adds "=" and the limit.
    stopped_step: int | None = None  # Where ASHA ended it.


class Part(NamedTuple):
    number: int
    submission: int
    mean_seconds: float  # Of its results.
    tables: dict[str, Path]  # The files of logged rows that go with it, by table.


class Failure(NamedTuple):
    submission: int
    error: str

    @property
    def cause(self) -> str:
        """One line: the exception, without the traceback above it."""
        lines = self.error.strip().splitlines()
        frames = [index for index, line in enumerate(lines) if line.startswith("  File ")]
        below = lines[frames[-1] :] if frames else lines
        return next((line for line in below if not line.startswith(" ")), lines[-1])

    @property
    def kind(self) -> str:
        """The same for errors that differ only in the values that they mention."""
        if places := re.findall(r'^  File ".*?([^/"]*)", (line \d+)', self.error, re.MULTILINE):
            return f"{self.cause.partition(':')[0]} at {places[-1]}"
        return re.sub(r"\d+", "0", self.cause)


def _part_table(outcomes: list[Outcome], submission: int, code: str) -> pa.Table:
    listed = [outcome for outcome in outcomes if isinstance(outcome.rows, list)]
    tabular = [outcome for outcome in outcomes if not isinstance(outcome.rows, list)]
    owners = [outcome for outcome in listed + tabular for _ in range(len(outcome.rows))]
    columns = [
        [outcome.trial for outcome in owners],
        [outcome.attempt for outcome in owners],
        [submission] * len(owners),
        [code] * len(owners),
        [outcome.seconds for outcome in owners],
        [outcome.resumes for outcome in owners],
        [outcome.artifacts for outcome in owners],
        [outcome.error and outcome.error.encode(errors="backslashreplace") for outcome in owners],
        [outcome.exhausted for outcome in owners],
        [outcome.stopped_step for outcome in owners],
    ]
    part = pa.table(columns, schema=_BOOKKEEPING)
    rows = [row for outcome in listed for row in outcome.rows]
    # The extra column keeps the number of rows where a job returns no column of its own.
    own = stack([to_table([*rows, {"trial_id": None}]).slice(0, len(rows)), *(o.rows for o in tabular)])
    for name in own.drop_columns("trial_id").column_names:
        part = part.append_column(name, own[name])
    return part


class Ledger:
    """What has been published so far. `refresh` reads only the parts that are new.

    Workers leave out `check_tables`: their submission has just checked them, and struck out what was damaged.
    """

    def __init__(self, folder: Folder, *, check_tables: bool = True) -> None:
        self.folder, self._check_tables = folder, check_tables
        self.done: dict[str, Part] = {}
        self.artifacts: dict[str, str] = {}  # Of the results that have any.
        self.stopped_early: set[str] = set()  # Of those that are done.
        self.failures: dict[str, Failure] = {}  # The latest of each trial, even if it is done since.
        self.exhausted: dict[str, dict[str, str]] = {}  # By trial: the last limit of each resource that it ran into.
        self.damaged: dict[int, str] = {}  # By part: what is wrong with it, until it is struck out.
        self._last = 0

    def part(self, number: int) -> Path:
        return self.folder.results / f"{number:06d}.parquet"

    def _highest(self) -> int:
        return max(numbered(self.folder.results, ".parquet", _STRUCK), default=0)

    def _read(self, number: int) -> None:
        file = open_parquet(self.part(number))
        tables = {
            key.decode().removeprefix(_TABLE_KEY): self.folder.tables / name.decode()
            for key, name in (file.schema_arrow.metadata or {}).items()
            if key.decode().startswith(_TABLE_KEY)
        }
        for path in tables.values() if self._check_tables else ():
            open_parquet(path)
        rows = file.read(_BOOKKEEPING.names, use_threads=False)
        submission, trials = rows["trial_submission"][0].as_py(), rows["trial_id"].to_pylist()

        def filled(column: str) -> dict[str, Any]:
            values = rows[column].to_pylist() if rows[column].null_count < len(trials) else ()
            return {trial: value for trial, value in zip(trials, values, strict=False) if value is not None}

        errors = filled("trial_error")
        self.failures |= {trial: Failure(submission, error) for trial, error in errors.items()}
        for trial, exhausted in filled("trial_exhausted").items():
            resource, _, limit = exhausted.partition("=")
            self.exhausted.setdefault(trial, {})[resource] = limit
        new = {t: took for t, took in filled("trial_seconds").items() if t not in errors and t not in self.done}
        self.done |= dict.fromkeys(new, Part(number, submission, sum(new.values()) / max(1, len(new)), tables))
        self.artifacts |= {trial: path for trial, path in filled("trial_artifacts").items() if trial in new}
        self.stopped_early |= filled("trial_stopped_step").keys() & new.keys()

    def refresh(self) -> "Ledger":
        # Every number is tried, since a directory listing may show a new file while it misses an older one.
        highest, struck = self._highest(), set(numbered(self.folder.results, _STRUCK))
        for number in range(self._last + 1, highest + 1):
            try:
                if number not in struck:
                    self._read(number)
            except Damaged as error:
                self.damaged[number] = str(error)
            self._last = number
        return self

    def strike_damaged(self) -> list[str]:
        """Put the damaged parts out of use for good, so that their trials can be redone. Returns what was wrong."""
        damaged, self.damaged = self.damaged, {}
        for number, damage in damaged.items():
            publish(self.part(number).with_suffix(_STRUCK), damage)
        return list(damaged.values())

    def mean_seconds(self, trials: Iterable[str]) -> float | None:
        """How long those of the trials took that are done."""
        seconds = [part.mean_seconds for part in map(self.done.get, trials) if part]
        return sum(seconds) / len(seconds) if seconds else None

    def publish(self, outcomes: list[Outcome], submission: int, code: str) -> None:
        """Add one part. Its logged tables go first, so that a visible result always has them."""
        metadata = {}
        for name in {name for outcome in outcomes for name in outcome.tables}:
            logged = [
                table.add_column(0, "trial_id", pa.repeat(outcome.trial, table.num_rows))
                for outcome in outcomes
                if (table := outcome.tables.get(name)) is not None
            ]
            metadata[_TABLE_KEY + name] = file = f"{name}/{secrets.token_hex(8)}.parquet"
            publish(self.folder.tables / file, parquet_bytes(stack(logged)))
        data = parquet_bytes(_part_table(outcomes, submission, code).replace_schema_metadata(metadata))
        publish_first(self.folder.results, (self.part(n).name for n in itertools.count(self._highest() + 1)), data)
