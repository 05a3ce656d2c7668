"""A sweep's tables as polars frames: each trial's parameters beside the rows of its one result."""

from collections.abc import Iterator
from typing import cast

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from sweeplab.sweep.errors import BadInput, suggestion
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.ledger import Ledger, Part
from sweeplab.sweep.publish import read_parquet
from sweeplab.sweep.rows import stack
from sweeplab.sweep.submission import Stage

RESULTS = "results"


def _frame(table: pa.Table) -> pl.DataFrame:
    return cast(pl.DataFrame, pl.from_arrow(table))


def _concat(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return frames[0] if len(frames) == 1 else _frame(stack([frame.to_arrow() for frame in frames]))


def _join(params: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """A job's column that repeats or fills in a parameter merges with it. One that differs is `result.NAME`."""
    shared = [name for name in rows.columns if name in params.columns and name != "trial_id"]
    renamed = rows.rename({name: f"result.{name}" for name in shared})
    joined = params.join(renamed, on="trial_id", maintain_order="left_right")
    for name in shared:
        given, returned = joined[name], joined[f"result.{name}"]
        numbers = given.dtype.is_numeric() and returned.dtype.is_numeric()
        if given.is_null().all():
            joined = joined.with_columns(returned.alias(name)).drop(returned.name)
        elif (numbers or given.dtype == returned.dtype) and (given == returned).all():
            filled = given.fill_null(returned) if given.has_nulls() else given
            joined = joined.with_columns(filled).drop(returned.name)
    return joined


class Results:
    """Reads the results that were published when it was made.

    With `everything`, trials and stages that have left the grid are included.
    """

    def __init__(self, folder: Folder, *, everything: bool = False) -> None:
        self._folder, self.ledger, self._everything = folder, Ledger(folder).refresh(), everything
        submissions = folder.submissions()[::-1] if everything else folder.submissions()[-1:]
        # For each stage, the sweeps that it was part of, newest first.
        self._versions: dict[str, dict[str, dict[str, Stage]]] = {}
        for submission in submissions:
            for name, stage in submission.stages.items():
                self._versions.setdefault(name, {}).setdefault(stage.trials, submission.stages)
        self.stages = {name: next(iter(versions.values()))[name] for name, versions in self._versions.items()}

    def _params_in(self, stages: dict[str, Stage], name: str) -> tuple[pl.DataFrame, list[str]]:
        stage = stages[name]
        params = _frame(self._folder.trials(stage.trials).drop_columns("trial_params"))
        if stage.after is None:
            return params.drop("trial_parent"), stage.varied
        parents, varied = self._params_in(stages, stage.after)
        names = {column: f"{stage.after}.{column}" if column in params else column for column in varied}
        inherited = parents.select("trial_id", *varied).rename(names | {"trial_id": "trial_parent"})
        params = params.join(inherited, on="trial_parent", maintain_order="left")
        first = ["trial_id", *names.values()]
        return params.select(*first, pl.exclude(first)), [*names.values(), *stage.varied]

    def params(self, stage: str) -> tuple[pl.DataFrame, list[str]]:
        """A row for each trial, finished or not, and the columns that vary, the parent's included."""
        versions = [self._params_in(stages, stage) for stages in self._versions[stage].values()]
        params = _concat([frame for frame, _ in versions])
        varied = list(dict.fromkeys(column for _, columns in versions for column in columns))
        if self._everything:
            current = self._folder.submissions()[-1].stages.get(stage)
            in_grid = pl.col("trial_id").is_in(self._folder.trial_ids(current.trials) if current else [])
            params = params.unique("trial_id", keep="first", maintain_order=True)
            params = params.with_columns(trial_in_grid=in_grid)
        return params, varied

    def _ids(self, stage: str) -> set[str]:
        return {trial for trials in self._versions[stage] for trial in self._folder.trial_ids(trials)}

    def caveats(self, stage: str | None = None) -> list[str]:
        """What a reader of a stage's tables, or of every stage's, must know about them."""
        caveats = [f"{damage}, so the results that go with it are left out." for damage in self.ledger.damaged.values()]
        for name in self.chosen(stage):
            trials = self._ids(name)
            if missing := trials - self.ledger.done.keys():
                caveats.append(
                    f"{len(missing):,} of the {len(trials):,} trials of {name} have no result"
                    f" ({len(missing & self.ledger.failures.keys()):,} failed), and the others may not be typical."
                )
            if stopped := trials & self.ledger.stopped_early:
                caveats.append(
                    f"ASHA stopped {len(stopped):,} of the {len(trials):,} trials of {name} early: see"
                    " trial_stopped_step. The others were kept for doing well, so they are not typical."
                )
            submissions = {self.ledger.done[trial].submission for trial in trials - missing}
            if (codes := len({self._folder.submission(number).code for number in submissions})) > 1:
                caveats.append(f"The results of {name} come from {codes} versions of the code: see trial_code.")
        return caveats

    def _parts(self, stage: str) -> list[tuple[Part, list[str]]]:
        """The stage's finished trials, by the part that holds their result."""
        parts: dict[int, list[str]] = {}
        for trial in self._ids(stage):
            if part := self.ledger.done.get(trial):
                parts.setdefault(part.number, []).append(trial)
        return [(self.ledger.done[trials[0]], trials) for _, trials in sorted(parts.items())]

    def table_names(self, stage: str) -> list[str]:
        """The tables that the stage's finished trials have logged."""
        return sorted({name for part, _ in self._parts(stage) for name in part.tables})

    def _pieces(self, stage: str, table: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """A table's rows without the parameters, a file at a time. A trial's rows are all in one piece."""
        for part, trials in self._parts(stage):
            if file := self.ledger.part(part.number) if table == RESULTS else part.tables.get(table):
                rows = read_parquet(file, columns)
                yield rows.filter(pc.is_in(rows["trial_id"], pl.Series(trials).to_arrow().cast(pa.string())))

    def batches(self, stage: str, table: str, columns: list[str], size: int) -> Iterator[pl.DataFrame]:
        """These columns of a table, where it has them, in frames of whole trials and about `size` rows."""
        pieces, rows = [], 0
        for piece in self._pieces(stage, table, columns):
            pieces.append(piece)
            if (rows := rows + piece.num_rows) >= size:
                yield _frame(stack(pieces))
                pieces, rows = [], 0
        if pieces:
            yield _frame(stack(pieces))

    def _stage_table(self, stage: str, table: str) -> pl.DataFrame:
        params, varied = self.params(stage)
        pieces = list(self._pieces(stage, table))
        if table != RESULTS:
            params = params.select("trial_id", *varied)
        if not pieces:
            return params.clear()
        joined = _join(params, _frame(stack(pieces)))
        if table != RESULTS:
            return joined
        artifacts = pl.lit(f"{self._folder.root}/") + pl.col("trial_artifacts")
        joined = joined.drop("trial_error", "trial_exhausted").with_columns(trial_artifacts=artifacts)
        if not self._everything and not self.stages[stage].asha:
            joined = joined.drop("trial_stopped_step")
        last = [name for name in joined.columns if name.startswith("trial_") and name != "trial_id"]
        return joined[[name for name in joined.columns if name not in last] + last]

    def chosen(self, stage: str | None, table: str = RESULTS) -> list[str]:
        """That stage; or with none, every stage that has the table."""
        if stage is not None and stage not in self.stages:
            raise BadInput(f"{self._folder.root} has no stage {stage!r}. {suggestion(stage, self.stages)}")
        stages = list(self.stages) if stage is None else [stage]
        if table == RESULTS:
            return stages
        logged = {name: self.table_names(name) for name in stages}
        known = sorted({RESULTS, *(name for names in logged.values() for name in names)})
        if table not in known and any(self._parts(name) for name in stages):
            raise BadInput(f"no finished trial has logged a table {table!r}. {suggestion(table, known)}")
        return [name for name in stages if table in logged[name]] or stages

    def table(self, stage: str | None = None, table: str = RESULTS) -> pl.DataFrame:
        """One stage's table. With no stage, that of every stage, told apart by `trial_stage`."""
        stages = self.chosen(stage, table)
        if len(stages) == 1:
            return self._stage_table(stages[0], table)
        return _concat([self._stage_table(s, table).with_columns(trial_stage=pl.lit(s)) for s in stages])

    def query(self, sql: str, stage: str | None = None, table: str = RESULTS) -> pl.DataFrame:
        """Run SQL, in which `results` is the chosen table, and stages and logged tables go by their names."""
        logged = {name for each in self.stages for name in self.table_names(each)}
        sources = {name: (name, RESULTS) for name in self.stages} | {name: (stage, name) for name in logged}
        sources[RESULTS] = (stage, table)
        frames = {name: self.table(*source) for name, source in sources.items() if name in sql}
        try:
            return pl.SQLContext(frames).execute(sql, eager=True)
        except pl.exceptions.PolarsError as error:
            problem = str(error).splitlines()[0]
            remedy = f'The tables are {", ".join(sources)}. Put dotted names in double quotes: "optimizer.lr".'
            raise BadInput(f"--sql: {problem}. {remedy}") from None
