"""From a sweep file to its trials and their ids."""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from sweeplab.sweep.errors import BadInput, sentence
from sweeplab.sweep.grid import MAX_TRIALS, Grid
from sweeplab.sweep.inputs import Input, locate
from sweeplab.sweep.job import Job, Setting, find, import_function, import_job
from sweeplab.sweep.parameters import leaves
from sweeplab.sweep.rows import to_table
from sweeplab.sweep.settings import read_settings
from sweeplab.sweep.submission import Stage
from sweeplab.sweep.sweep_file import StageFile, SweepFile

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


@dataclass(frozen=True)
class Expansion:
    """A sweep's stages, parents first, and for each a table of its trials."""

    name: str
    stages: dict[str, Stage]
    trials: dict[str, pa.Table]
    jobs: dict[str, Job] = field(default_factory=dict)  # Those that have been imported, by stage.

    def job(self, stage: str, directory: Path) -> Job:
        if stage not in self.jobs:
            self.jobs[stage] = find(import_job, self.stages[stage].job, directory)
        return self.jobs[stage]


def _without_nones(table: dict[str, Any]) -> dict[str, Any]:
    """So that a job can gain a parameter, or a whole group of them, without changing its old ids."""
    kept = {}
    for key, value in table.items():
        if isinstance(value, dict) and value:
            value = _without_nones(value) or None
        if value is not None:
            kept[key] = value
    return kept


def trial_id(origin: str, parent: str | None, identity: str) -> str:
    """80 bits in base 32, which unlike hexadecimal is never taken for a number by a spreadsheet."""
    digest = hashlib.sha256(f"{origin}\n{parent or ''}\n{identity}".encode()).digest()
    return base64.b32encode(digest[:10]).decode().lower()


class _StageExpander:
    def __init__(self, file: StageFile, job: Job, grid: Grid, directory: Path) -> None:
        self.file, self.job, self.grid, self.directory = file, job, grid, directory
        self.resources = file.resources.resolved(job.traits.distributed)
        self.inputs: dict[str, Input] = {}

    def _fingerprint(self, path: Path) -> str:
        if str(path) not in self.inputs:
            self.inputs[str(path)] = Input.of(locate(path, self.directory))
        return self.inputs[str(path)].sha256 or str(path)

    def _check(self, arguments: dict[str, Any], settings: list[Setting]) -> None:
        try:
            for setting in settings if self.job.traits.check else ():
                self.job.traits.check(arguments, setting)  # type: ignore[misc]
        except ValueError as error:
            raise BadInput(sentence(error)) from None

    def _points(self, settings: list[Setting]) -> dict[str, dict[str, Any]]:
        """A row for each distinct point, under the text that identifies it."""
        rows: dict[str, dict[str, Any]] = {}
        for arm, point in self.grid:
            arguments = self.job.parameters.resolve(point)
            stored = self.job.parameters.stored(arguments, self._fingerprint)
            identity = _canonical(_without_nones(stored))
            if self.inputs:
                stored = self.job.parameters.stored(arguments)
            self._check(arguments, settings)
            row = {"trial_params": json.dumps(stored)} | ({} if arm is None else {"arm": arm})
            first = rows.setdefault(identity, row | {".".join(key): value for key, value in leaves(stored)})
            if arm is not None and first["arm"] != arm:
                raise BadInput(f"arms {first['arm']!r} and {arm!r} are the same trials. Change or remove one.")
        if not rows:
            raise BadInput("exclude: this leaves the stage with no trials. Remove a rule.")
        return rows

    def trials(self, parent_job: str | None, parent_trials: pa.Table | None) -> pa.Table:
        parents: dict[str | None, str] = {None: "{}"}
        if parent_trials is not None:
            parents = dict(zip(*parent_trials.select(["trial_id", "trial_params"]).to_pydict().values(), strict=True))
        settings = [
            Setting(self.resources.world_size, self.directory, parent_job, json.loads(params))
            for params in (parents.values() if self.job.traits.check else ())
        ]
        points = self._points(settings)
        stopping = [self.file.asha.model_dump()] if self.file.asha else []  # So that no cut run passes for a full one.
        origin = _canonical([self.file.job, self.job.traits.version, self.file.version, *stopping])
        table = pa.concat_tables([to_table(list(points.values()))] * len(parents)).combine_chunks()
        ids = [trial_id(origin, parent, identity) for parent in parents for identity in points]
        table = table.add_column(0, "trial_id", pa.array(ids))
        return table.add_column(1, "trial_parent", pa.array([p for p in parents for _ in points], pa.string()))

    def _imports(self, trials: pa.Table) -> list[str]:
        found = []
        for parameter in set(self.job.traits.imports).intersection(trials.column_names):
            for name in (name for name in trials[parameter].unique().to_pylist() if ":" in (name or "")):
                try:
                    find(import_function, name, self.directory)
                except BadInput as error:
                    raise BadInput(f"{parameter}: {error}") from None
                found.append(name)
        return sorted(found)

    def stage(self, trials: pa.Table) -> Stage:
        names = trials.column_names
        varied = [name for key in self.grid.varied for name in names if f"{name}.".startswith(f"{key}.")]
        traits = self.job.traits
        return Stage(
            job=self.file.job,
            job_version=traits.version,
            after=self.file.after,
            resources=self.resources,
            keep_going=self.file.keep_going,
            asha=self.file.asha,
            distributed=traits.distributed,
            elastic=traits.elastic,
            imports=self._imports(trials),
            typical_seconds=traits.seconds,
            preload=traits.preload,
            varied=list(dict.fromkeys(["arm"] * bool(self.file.arms) + varied)),
            inputs=self.inputs,
        )


def expand(path: Path) -> Expansion:
    """Read and check a sweep file. Writes nothing."""
    sweep, directory = read_settings(path, SweepFile), path.absolute().parent.resolve()
    expanders: dict[str, _StageExpander] = {}
    sizes: dict[str | None, int] = {None: 1}
    for name in sweep.in_order():
        file = sweep.stages[name]
        try:
            job = find(import_job, file.job, directory)
        except BadInput as error:
            raise BadInput(f"{path}: stages.{name}.job: {error}") from None
        try:
            expanders[name] = _StageExpander(file, job, Grid(file, job.parameters), directory)
        except BadInput as error:
            raise BadInput(f"{path}: stages.{name}.{error}") from None
        sizes[name] = expanders[name].grid.size() * sizes[file.after]
    if sum(sizes[name] for name in expanders) > MAX_TRIALS:
        raise BadInput(f"{path}: a sweep can have at most {MAX_TRIALS:,} trials. Shorten an axis, or split it.")

    expansion = Expansion(sweep.name or path.stem, {}, {}, {name: each.job for name, each in expanders.items()})
    for name, expander in expanders.items():
        after = expander.file.after
        try:
            parent = (sweep.stages[after].job, expansion.trials[after]) if after else (None, None)
            expansion.trials[name] = expander.trials(*parent)
            expansion.stages[name] = expander.stage(expansion.trials[name])
        except BadInput as error:
            raise BadInput(f"{path}: stages.{name}: {error}") from None
    return expansion
