"""The layout of a sweep folder. docs/folder.md describes it for readers of the files."""

import hashlib
import json
import os
import shlex
from pathlib import Path
from typing import Self

import pyarrow as pa
from pydantic import ValidationError

from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.publish import Damaged, parquet_bytes, publish, read_parquet
from sweeplab.sweep.submission import Submission

FORMAT = 1
MARKER = "sweep.json"

# The markers of a submission.
LAUNCHED = "launched"  # Its command will start no more workers.
CANCELLED = "cancelled"  # Its workers stop, or do not start, when they see this.
DISK_FULL = "disk-full"  # A worker could not publish. Being empty, this can still be written.
HALTED = "halted-{stage}"  # The stage's trials all fail alike, so its workers start no more.


def listed(directory: Path, suffix: str = "") -> list[str]:
    """The sorted names of the published files in a directory, which need not exist yet."""
    try:
        return sorted(name for name in os.listdir(directory) if name.endswith(suffix) and name[0] != ".")
    except FileNotFoundError:
        return []


def numbered(directory: Path, *suffixes: str) -> list[int]:
    """The numbers of the files that are named by one and end in one of the suffixes, in order."""
    stems = (name.partition(".")[0] for name in listed(directory) if name.endswith(suffixes))
    return sorted({int(stem) for stem in stems if stem.isdecimal()})


class Folder:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().resolve()
        self.results = self.root / "results"
        self.tables = self.root / "tables"
        self.code = self.root / "code"
        self.logs = self.root / "logs"
        self.checkpoints = self.root / "checkpoints"
        self.rungs = self.root / "rungs"
        self._submissions: dict[int, Submission] = {}
        self._ids: dict[str, list[str]] = {}

    @classmethod
    def open(cls, root: str | os.PathLike[str]) -> Self:
        """An existing sweep."""
        folder = cls(root)
        if not (folder.root / MARKER).is_file():
            raise BadInput(f"{root} is not a sweep folder. Give the folder that `sweeplab submit` printed.")
        folder.check_usable()
        if not folder.submissions():
            raise BadInput(f"{root} has no submission yet. Run `sweeplab submit` on its sweep file.")
        return folder

    @property
    def argument(self) -> str:
        """The folder as it would be typed in a command."""
        here = Path.cwd()
        short = self.root.relative_to(here) if self.root.is_relative_to(here) else self.root
        return shlex.quote(str(self.root if str(short).startswith("-") else short))

    def check_usable(self) -> None:
        """Refuse anything but a sweep that this version can read, an empty folder or a new one."""
        if not self.root.exists() or (self.root.is_dir() and not listed(self.root)):
            return
        try:
            version = json.loads((self.root / MARKER).read_bytes())["sweeplab_format"]
        except (OSError, ValueError, LookupError, TypeError):
            raise BadInput(f"{self.root} is not a sweep folder, nor empty. Choose another with --dir.") from None
        if version != FORMAT:
            raise BadInput(f"{self.root} has format {version}, but this version reads {FORMAT}. Upgrade sweeplab.")

    def create(self) -> None:
        publish(self.root / MARKER, json.dumps({"sweeplab_format": FORMAT}))

    def _record(self, number: int) -> Path:
        return self.root / "submissions" / f"{number:04d}.json"

    def submission(self, number: int) -> Submission:
        if number not in self._submissions:
            try:
                self._submissions[number] = Submission.model_validate_json(self._record(number).read_bytes())
            except ValidationError:
                raise Damaged(f"{self._record(number)} is damaged. Remove it, and submit again") from None
        return self._submissions[number]

    def submissions(self) -> list[Submission]:
        """Oldest first. The last one defines the current grid."""
        return [self.submission(number) for number in numbered(self.root / "submissions", ".json")]

    def add_submission(self, submission: Submission) -> bool:
        """False if somebody else has taken its number."""
        return publish(self._record(submission.number), submission.model_dump_json(indent=1))

    def of_submission(self, number: int) -> Path:
        """Where a submission's markers, claims and scheduler files are."""
        return self._record(number).with_suffix("")

    def mark(self, number: int, marker: str) -> None:
        publish(self.of_submission(number) / marker, b"")

    def marked(self, number: int, marker: str) -> bool:
        return (self.of_submission(number) / marker).exists()

    def called_off(self, number: int) -> bool:
        """Whether a submission should start no more workers."""
        return self.marked(number, CANCELLED) or self.marked(number, DISK_FULL)

    def mark_progress(self, number: int, stage: str, worker: int, restarts: int) -> None:
        """This run of a worker has left a result or a checkpoint."""
        self.mark(number, f"progress/{stage}/{worker}/{restarts}")

    def last_progress(self, number: int, workers: str) -> int:
        """The last run in which any of the workers did, or -1. They are given by a pattern: STAGE/WORKER."""
        return max((int(run.name) for run in self.of_submission(number).glob(f"progress/{workers}/[0-9]*")), default=-1)

    def add_note(self, number: int, text: str) -> None:
        """Leave a line for `status` to show. Workers that say the same share one."""
        name = hashlib.sha256(text.encode()).hexdigest()[:16]
        publish(self.of_submission(number) / "notes" / f"{name}.txt", text)

    def notes(self, number: int) -> list[str]:
        directory = self.of_submission(number) / "notes"
        return [(directory / name).read_text(encoding="utf-8") for name in listed(directory)]

    def add_trials(self, trials: pa.Table) -> str:
        """Store a table of trials under the hash of its contents, and return that name."""
        data = parquet_bytes(trials)
        name = hashlib.sha256(data).hexdigest()[:16] + ".parquet"
        publish(self.root / "trials" / name, data)
        return name

    def trials(self, name: str, columns: list[str] | None = None) -> pa.Table:
        try:
            return read_parquet(self.root / "trials" / name, columns)
        except Damaged as error:
            raise Damaged(f"{error}. Remove it, and submit the sweep file again: no result is lost") from None

    def trial_ids(self, name: str) -> list[str]:
        if name not in self._ids:
            self._ids[name] = self.trials(name, ["trial_id"])["trial_id"].to_pylist()
        return self._ids[name]

    def artifacts(self, trial: str, attempt: str) -> Path:
        return self.root / "artifacts" / trial / attempt
