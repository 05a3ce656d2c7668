"""Making a study of a sweep's stages, or of a table of the user's own: which statistics apply to which rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from sweeplab.analysis import compression, generalization, runs, summaries
from sweeplab.analysis.own_table import SKETCH_COLUMNS, read_own_table, whole_trials
from sweeplab.analysis.settings import labels, replicates, setting_labels, telling
from sweeplab.analysis.spikes import SIGNALS
from sweeplab.analysis.study import ROWS_AT_ONCE, Choices, Study, optional
from sweeplab.sweep.errors import BadInput, suggestion
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.results import Results

_LADDER = ("method", "d", "p", "n", "m", "ratio", "target_epsilon")


def _has_numbers(frame: pl.DataFrame, *columns: str) -> bool:
    return all(column in frame and frame[column].dtype.is_numeric() for column in columns)


class _Stage:
    def __init__(self, study: Study, results: Results, name: str) -> None:
        self.study, self.results, self.name, self.stage = study, results, name, results.stages[name]
        self.params, self.varied = results.params(name)
        rows = results.table(name)
        self.rows = rows.with_columns(setting=setting_labels(rows, self.varied, name))
        self.trials = self.rows.unique("trial_id", keep="last", maintain_order=True)
        self.stopped = pl.col("trial_id").is_in(list(results.ledger.stopped_early))
        self.own_arm = ["arm"] * ("arm" in self.stage.varied)

    def note_unequal_seeds(self) -> None:
        counts = self.trials.group_by("setting").len()["len"]
        if counts.n_unique() > 1 and any(replicates(self.trials.head(1), self.varied)):
            self.study.caveats.append(
                f"The settings of {self.name} have unequal numbers of seeds, from {min(counts)} to {max(counts)}."
            )

    def _steps(self, columns: tuple[str, ...]) -> Iterator[pl.DataFrame]:
        for steps in self.results.batches(self.name, "steps", ["trial_id", "step", *columns], ROWS_AT_ONCE):
            steps = steps.remove(self.stopped) if self.stage.asha else steps
            if steps.height and any(_has_numbers(steps, "step", signal) for signal in SIGNALS):
                yield steps.select("trial_id", "step", *(c for c in columns if _has_numbers(steps, c))).drop_nulls(
                    "step"
                )

    def add_stability(self) -> None:
        lengths = (steps.group_by("trial_id").agg(pl.col("step").n_unique())["step"] for steps in self._steps(SIGNALS))
        if longest := max((max(each, default=0) for each in lengths), default=0):
            stated = self.trials.select("trial_id", pl.exclude(self.params.columns))
            planned = self.params.join(stated, on="trial_id", how="left", maintain_order="left")
            steps, fair = self._steps(runs.COLUMNS), not self.stage.asha
            self.study.add_stability(self.name, planned, self.varied, steps, longest, compare=fair)

    def _with_source(self, left_out: list[str]) -> pl.DataFrame:
        sources = [name for name in self.varied if name not in left_out]
        return self.rows.with_columns(source=setting_labels(self.rows, sources, self.stage.after or self.name))

    def add_exponents(self) -> None:
        # The stage's own arms only name values that other columns hold, and may be the rungs of a ladder.
        rows = self._with_source([*_LADDER, *self.own_arm])
        self.study.add_exponents(self.name, rows.with_columns(replicate=replicates(rows, self.varied)))

    def add_compression(self) -> None:
        rows = self._with_source([*compression.METHOD, "ratio", *self.own_arm])
        how = telling(rows, [name for name in self.stage.varied if name in compression.METHOD])
        method = pl.when(pl.col("ratio") == 1).then(pl.lit("uncompressed")).otherwise(labels(rows, how, "compressed"))
        self.study.add(self.name, compression=compression.frontier(rows.with_columns(method=method)))

    def add_generalization(self) -> None:
        counts = self.results.table(self.name, "counts")
        if (
            set(generalization.COLUMNS) <= set(counts.columns)
            and (found := generalization.generalization(counts)).height
        ):
            found = self.trials["trial_id", "setting"].join(found, on="trial_id", maintain_order="left")
            self.study.add(self.name, generalization_trials=found, generalization=generalization.by_setting(found))

    def add_summaries(self, *, with_best: bool) -> None:
        numbers = (name for name, dtype in self.rows.schema.items() if dtype.is_numeric() or dtype == pl.Boolean)
        metrics = [name for name in numbers if name not in self.params and not name.startswith("trial_")]
        resources = self.stage.resources
        cost = summaries.cost(
            self.trials["trial_seconds"], resources.nodes * resources.cpus_per_node, resources.nodes * resources.gpus
        )
        self.study.add(self.name, cost=cost)
        if metrics:
            self.study.add(self.name, means=(means := summaries.metric_means(self.rows, metrics)))
            asked = self.study.choices.goal
            if goal := asked if asked and asked.metric in metrics else with_best and summaries.goal_of(metrics):
                self.study.add(self.name, best=summaries.best_setting(self.rows, means, self.varied, goal))

    def add_all(self) -> None:
        self.note_unequal_seeds()
        if is_compression := _has_numbers(self.rows, *compression.COLUMNS):
            self.add_compression()
        else:
            self.add_stability()
        if is_sketch := _has_numbers(self.rows, *SKETCH_COLUMNS):
            self.add_exponents()
        if "counts" in self.results.table_names(self.name):
            self.add_generalization()
        self.add_summaries(with_best=not (is_sketch or is_compression))  # Their best is always the largest.


def study_sweep(folder: Folder, choices: Choices | None = None) -> Study:
    results = Results(folder)
    study = Study(folder.submissions()[-1].name, choices or Choices(), results.caveats())
    if study.choices.columns:
        raise BadInput("--column is for a table of your own, and this is a sweep. Leave it out.")
    for name in results.stages:
        if (stage := _Stage(study, results, name)).rows.height:
            stage.add_all()
    metrics = study.tables["means"]["metric"].unique().sort().to_list() if "means" in study.tables else []
    if (goal := study.choices.goal) and study.tables and goal.metric not in metrics:
        raise BadInput(f"no finished trial has a number called {goal.metric!r}. {suggestion(goal.metric, metrics)}")
    return study


def _add_own_steps(study: Study, path: Path, table: pl.LazyFrame) -> None:
    """A trial's arm, seed and validation loss are the last that its rows give, and its `lr` the highest."""
    names, last = table.collect_schema().names(), pl.col("step").max()
    trials = (
        table.group_by("trial_id").agg(pl.len(), *[pl.col("lr").max()] * ("lr" in names)).collect(engine="streaming")
    )
    for name in (name for name in ("arm", "seed", "valid_loss") if name in names):
        given = table.drop_nulls(name).group_by("trial_id", name).agg(last).collect(engine="streaming")
        trials = trials.join(
            given.sort("step").group_by("trial_id").agg(pl.col(name).last()), on="trial_id", how="left"
        )
    trials = trials.sort("trial_id")
    varied: list[str] = (
        [name for name in ("arm", "lr", "seed") if name in names] if {"arm", "seed"} & set(names) else ["trial_id"]
    )
    if "arm" in names and ("seed" not in names or trials[varied].is_duplicated().any()):
        study.caveats.append(
            "Trials that no seed tells apart from the others of their arm are left out of comparisons."
        )
    study.add_stability(path.stem, trials, varied, whole_trials(path, table, trials, ROWS_AT_ONCE), max(trials["len"]))


def study_file(path: Path, choices: Choices | None = None) -> Study:
    study = Study(path.name, choices or Choices())
    with tempfile.TemporaryDirectory() as scratch:
        table = read_own_table(path, study.choices.columns, Path(scratch))
        if "step" in table.collect_schema():
            _add_own_steps(study, path, table)
        else:
            rows = table.collect()
            source, seed = (optional(rows, name, pl.String()) for name in ("source", "seed"))
            study.add_exponents(path.stem, rows.with_columns(source.fill_null(path.stem), replicate=seed))
    return study
