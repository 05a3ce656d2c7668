"""Checkpoints: folders that a job fills, and that count only once their manifest is published."""

import contextlib
import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import Field, ValidationError

from sweeplab.sweep.folder import Folder, listed
from sweeplab.sweep.inputs import checksum
from sweeplab.sweep.publish import parquet_bytes, publish, read_parquet
from sweeplab.sweep.submission import Record

KEPT = 2  # The older one is there in case the newer turns out damaged.
MANIFEST = "manifest.json"
_LATEST = ".latest.json"


class Checkpoint(Record):
    trial: str
    attempt: str
    serial: int
    world_size: int
    seconds: float
    resumes: int
    progress: float | None
    checksums: dict[str, str] = Field(default_factory=dict)

    def path(self, folder: Folder) -> Path:
        return folder.checkpoints / self.trial / f"{self.serial:08d}-{self.attempt}"

    def state(self, folder: Folder) -> Path:
        """The job's own files."""
        return self.path(folder) / "state"

    def seal(self, folder: Folder, tables: dict[str, pa.Table]) -> None:
        """Make it count, together with the rows logged so far, and remove the ones that it outdates."""
        path = self.path(folder)
        for name, table in tables.items():
            publish(path / f"{name}.parquet", parquet_bytes(table))
        self.checksums = {str(f.relative_to(path)): checksum(f) for f in path.rglob("*") if f.is_file()}
        publish(path / MANIFEST, self.model_dump_json())
        for name in listed(path.parent):
            if name < f"{self.serial - KEPT + 1:08d}":
                shutil.rmtree(path.parent / name, ignore_errors=True)

    def tables(self, folder: Folder) -> dict[str, pa.Table]:
        return {file.stem: read_parquet(file) for file in self.path(folder).glob("*.parquet")}

    def damaged_file(self, folder: Folder) -> Path | None:
        files = ((self.path(folder) / name, expected) for name, expected in self.checksums.items())
        return next((file for file, expected in files if not file.is_file() or checksum(file) != expected), None)


def sealed(folder: Folder, trial: str, on_damage: Callable[[Path], object] = str) -> Iterator[Checkpoint]:
    """A trial's checkpoints, newest first."""
    for name in reversed(listed(folder.checkpoints / trial)):
        manifest = folder.checkpoints / trial / name / MANIFEST
        try:
            yield Checkpoint.model_validate_json(manifest.read_bytes())
        except FileNotFoundError:  # Never finished, or just outdated.
            continue
        except ValidationError:
            on_damage(manifest)


def show_latest(folder: Folder, trial: str, row: dict[str, Any]) -> None:
    """Leave a running trial's step and loss for `status`. This is only a hint, so it is simply overwritten."""
    shown = {
        name: row[name] for name in ("step", "loss") if type(row.get(name)) in (int, float) and math.isfinite(row[name])
    }
    with contextlib.suppress(OSError):
        (folder.checkpoints / trial).mkdir(parents=True, exist_ok=True)
        (folder.checkpoints / trial / _LATEST).write_text(json.dumps(shown))


def latest(folder: Folder, trial: str) -> dict[str, float]:
    try:
        return dict(json.loads((folder.checkpoints / trial / _LATEST).read_bytes()))
    except (OSError, ValueError):
        return {}


def discard(folder: Folder, trials: set[str]) -> None:
    """Free the space of trials whose results are published."""
    for trial in trials.intersection(listed(folder.checkpoints)):
        shutil.rmtree(folder.checkpoints / trial, ignore_errors=True)
