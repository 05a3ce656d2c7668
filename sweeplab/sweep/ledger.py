"""The outcomes of attempts, as a numbered series of Parquet parts.

A part takes the lowest free number above those already there, so numbers order parts by when they became
visible, with no clock. A trial's result is the one in its lowest part: no later attempt can displace it.
"""

import itertools
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from sweeplab.sweep.folder import Folder, numbered
from sweeplab.sweep.publish import Damaged, parquet_bytes, publish, publish_first, read_parquet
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
    ]
)
_TABLE_KEY = "sweeplab.table."  # In a part's metadata, before the name of a table that goes with it.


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


class Done(NamedTuple):
    part: int
    submission: int
    attempt: str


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
    ]
    part = pa.table(columns, schema=_BOOKKEEPING)
    rows = [row for outcome in listed for row in outcome.rows]
    # The extra column keeps the number of rows where a job returns no column of its own.
    own = stack([to_table([*rows, {"trial_id": None}]).slice(0, len(rows)), *(o.rows for o in tabular)])
    for name in own.drop_columns("trial_id").column_names:
        part = part.append_column(name, own[name])
    return part


class Ledger:
    """What has been published so far. `refresh` reads only the parts that are new."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.done: dict[str, Done] = {}
        self.failures: dict[str, Failure] = {}  # The latest of each trial, even if it is done since.
        self.damaged: list[str] = []
        self._last = 0

    def part(self, number: int) -> Path:
        return self.folder.results / f"{number:06d}.parquet"

    def refresh(self) -> "Ledger":
        names = ["trial_id", "trial_submission", "trial_attempt", "trial_error"]
        for number in numbered(self.folder.results, ".parquet"):
            if number <= self._last:
                continue
            # A directory listing may show a new file while it misses an older one, so try the gap too.
            for unread in range(self._last + 1, number + 1):
                try:
                    columns = read_parquet(self.part(unread), names).select(names).to_pydict().values()
                except Damaged as error:
                    self.damaged += [str(error)] if unread == number else []
                    continue
                for trial, submission, attempt, failure in zip(*columns, strict=True):
                    if failure is not None:
                        self.failures[trial] = Failure(submission, failure)
                    elif trial not in self.done:
                        self.done[trial] = Done(unread, submission, attempt)
            self._last = number
        return self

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
        first = max(numbered(self.folder.results, ".parquet"), default=0) + 1
        publish_first(self.folder.results, (self.part(n).name for n in itertools.count(first)), data)

    def tables_of(self, number: int) -> dict[str, Path]:
        """The files of logged rows that go with a part, by table."""
        metadata = read_parquet(self.part(number), []).schema.metadata or {}
        return {
            key.decode().removeprefix(_TABLE_KEY): self.folder.tables / file.decode()
            for key, file in metadata.items()
            if key.decode().startswith(_TABLE_KEY)
        }
