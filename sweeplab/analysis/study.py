"""Applying the statistics to a sweep's stages, or to a table of the user's own."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from sweeplab.analysis.exponents import KEYS, choose_points, fit_exponents
from sweeplab.analysis.own_table import SKETCH_COLUMNS, read_own_table
from sweeplab.analysis.settings import setting_labels
from sweeplab.analysis.spikes import SIGNALS, choose_window, divergence, rates_by_setting, spike_rates
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.results import Results

ROWS_AT_ONCE = 2_000_000


@dataclass
class Study:
    """`tables` has, by name, the frames that the statistics gave. Each starts with the column `stage`."""

    name: str
    caveats: list[str] = field(default_factory=list)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)

    def _add(self, stage: str, **frames: pl.DataFrame) -> None:
        for name, frame in frames.items():
            if frame.height:
                staged = frame.select(pl.lit(stage).alias("stage"), pl.all())
                self.tables[name] = pl.concat([self.tables.get(name, staged.clear()), staged], how="diagonal_relaxed")

    def add_stability(self, stage: str, steps: Iterable[pl.DataFrame], window: int, trials: pl.DataFrame) -> None:
        """`steps` comes in batches of whole trials. `trials` has trial_id, setting, diverged and valid_loss."""
        batches = [spike_rates(each, window).join(divergence(each, window), on="trial_id") for each in steps]
        rates = trials.join(pl.concat(batches), on="trial_id", suffix="_in_steps", maintain_order="left_right")
        rates = rates.with_columns(diverged=pl.coalesce("diverged", "diverged_in_steps")).drop("diverged_in_steps")
        rates = rates.sort("signal", "detector", descending=[False, True], maintain_order=True)
        self._add(stage, spikes=rates, spike_rates=rates_by_setting(rates))

    def add_exponents(self, stage: str, sketches: pl.DataFrame) -> None:
        """`sketches` has source, d, p, n and epsilon, and perhaps method, m and trial_id."""
        points = choose_points(
            sketches.select(
                _optional(sketches, "trial_id", pl.String()),
                "source",
                _optional(sketches, "method", pl.String()).fill_null("unnamed"),
                *("d", "p", "n"),
                _optional(sketches, "m", pl.Float64()),
                pl.col("epsilon").cast(pl.Float64),
            ).drop_nulls(KEYS)
        )
        self._add(stage, exponents=fit_exponents(points), exponent_points=points.drop("widened"))


def _optional(frame: pl.DataFrame, column: str, dtype: pl.DataType) -> pl.Expr:
    return (pl.col(column) if column in frame else pl.lit(None)).cast(dtype, strict=False).alias(column)


def _has_numbers(frame: pl.DataFrame, *columns: str) -> bool:
    return all(column in frame and frame[column].dtype.is_numeric() for column in columns)


def _longest_run(steps: pl.DataFrame) -> int:
    return int(max(steps.group_by("trial_id").agg(pl.col("step").n_unique())["step"], default=0))


def _trial_facts(rows: pl.DataFrame, varied: list[str], stage: str) -> pl.DataFrame:
    rows = rows.unique("trial_id", keep="last", maintain_order=True)
    facts = _optional(rows, "diverged", pl.Boolean()), _optional(rows, "valid_loss", pl.Float64())
    return rows.select("trial_id", setting_labels(rows, varied, stage).alias("setting"), *facts)


def _add_logged_steps(study: Study, stage: str, results: Results, trials: pl.DataFrame, window: int | None) -> None:
    def batches() -> Iterable[pl.DataFrame]:
        for steps in results.batches(stage, "steps", ["trial_id", "step", *SIGNALS], ROWS_AT_ONCE):
            signals = [signal for signal in SIGNALS if _has_numbers(steps, "step", signal)]
            if signals:
                yield steps.select("trial_id", "step", *signals).drop_nulls("step")

    # The same window for all of a stage's runs, or their rates could not be compared.
    if longest := max(map(_longest_run, batches()), default=0):
        study.add_stability(stage, batches(), window or choose_window(longest), trials)


def study_sweep(folder: Folder, window: int | None = None) -> Study:
    """Of every stage that logged loss or grad_norm by step, or whose rows have d, p, n and epsilon."""
    results = Results(folder)
    study = Study(folder.submissions()[-1].name, results.caveats())
    for stage in results.stages:
        rows, (_, varied) = results.table(stage), results.params(stage)
        if rows.height:
            _add_logged_steps(study, stage, results, _trial_facts(rows, varied, stage), window)
        if _has_numbers(rows, *SKETCH_COLUMNS):
            # The stage's own arms only name values that other columns hold, and may be the rungs of a ladder.
            own_arm = {"arm"} & set(results.stages[stage].varied)
            sources = [name for name in varied if name not in {*KEYS[1:], "n", "m", "ratio", *own_arm}]
            labels = setting_labels(rows, sources, results.stages[stage].after or stage)
            study.add_exponents(stage, rows.with_columns(source=labels))
    return study


def study_file(path: Path, window: int | None = None) -> Study:
    table, study = read_own_table(path), Study(path.name)
    if "step" in table:
        trials = _trial_facts(table.select("trial_id"), ["trial_id"], path.stem)
        study.add_stability(path.stem, [table], window or choose_window(_longest_run(table)), trials)
    else:
        study.add_exponents(path.stem, table.with_columns(_optional(table, "source", pl.String()).fill_null(path.stem)))
    return study
