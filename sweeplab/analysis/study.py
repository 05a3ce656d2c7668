"""A study: the tables that the statistics give for some stages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import polars as pl

from sweeplab.analysis.comparisons import compare_arms, learning_rate_losses
from sweeplab.analysis.exponents import KEYS, choose_points, fit_exponents
from sweeplab.analysis.runs import Runs, read_runs
from sweeplab.analysis.settings import BASELINE, design
from sweeplab.analysis.spikes import choose_window, rates_by_setting
from sweeplab.analysis.summaries import Goal
from sweeplab.sweep.errors import BadInput, suggestion

ROWS_AT_ONCE = 2_000_000
OUTLINE_POINTS = 100_000  # For all of a stage's runs together, and at most so many for one:
MOST_POINTS = 600
# What a trial's own row may say. It has the last word, since it knows more than its steps show.
_STATED = {
    "diverged": pl.Boolean(),
    **dict.fromkeys(["diverged_step", "valid_loss", "penalty_gradient_share", "model.width"], pl.Float64()),
}


@dataclass(frozen=True)
class Choices:
    """The user's, where the defaults will not do."""

    window: int | None = None
    baseline: str | None = None
    goal: Goal | None = None
    columns: Mapping[str, str] = field(default_factory=dict)


def optional(frame: pl.DataFrame, column: str, dtype: pl.DataType) -> pl.Expr:
    usable = (
        column in frame
        and not frame[column].dtype.is_nested()
        and (dtype == pl.String or frame[column].dtype != pl.String)
    )
    return (pl.col(column) if usable else pl.repeat(None, pl.len())).cast(dtype, strict=False).alias(column)


@dataclass
class Study:
    """`tables` has, by name, the frames that the statistics gave. Each starts with the column `stage`."""

    name: str
    choices: Choices
    caveats: list[str] = field(default_factory=list)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)

    def add(self, stage: str, **frames: pl.DataFrame) -> None:
        for name, frame in frames.items():
            if frame.height:
                staged = frame.select(pl.lit(stage).alias("stage"), pl.all())
                self.tables[name] = pl.concat([self.tables.get(name, staged.clear()), staged], how="diagonal_relaxed")

    def of(self, stage: str, table: str) -> pl.DataFrame:
        """Empty if the stage has no such table."""
        return self.tables[table].filter(stage=stage) if table in self.tables else pl.DataFrame()

    def _baseline(self, stage: str, arms: list[str]) -> str:
        if (chosen := self.choices.baseline) is not None and chosen not in arms and len(arms) > 1:
            raise BadInput(f"--baseline: {stage} has no arm {chosen!r}. {suggestion(chosen, arms)}")
        return chosen or (BASELINE if BASELINE in arms else arms[0])

    def add_stability(
        self,
        stage: str,
        planned: pl.DataFrame,
        varied: list[str],
        steps: Iterable[pl.DataFrame],
        longest: int,
        *,
        compare: bool = True,
    ) -> None:
        """`planned` has a row for each trial, finished or not. `steps` comes in batches of whole trials."""
        window = self.choices.window or choose_window(longest)  # The same for all, or rates could not be compared.
        stretch = -(-longest // max(2, min(MOST_POINTS, OUTLINE_POINTS // planned.height)))
        runs = Runs(*map(pl.concat, zip(*(read_runs(batch, window, stretch) for batch in steps), strict=True)))
        stated = planned.select(optional(planned, name, dtype) for name, dtype in _STATED.items())
        designed = design(planned, varied, stage)
        trials = designed.hstack(stated).join(runs.facts, on="trial_id", suffix="_seen", maintain_order="left")
        trials = trials.with_columns(
            diverged=pl.coalesce("diverged", "diverged_seen") | ~pl.col("valid_loss").is_finite().fill_null(True)
        )
        trials = trials.with_columns(
            diverged_step=pl.when("diverged").then(pl.coalesce("diverged_step", "diverged_step_seen"))
        )
        rates = trials["trial_id", "setting", "diverged", "valid_loss"].join(
            runs.rates, on="trial_id", maintain_order="left_right"
        )
        rates = rates.sort("signal", "detector", descending=[False, True], maintain_order=True)
        self.add(
            stage,
            runs=trials.drop("diverged_seen", "diverged_step_seen"),
            spike_steps=runs.spikes,
            outlines=runs.outlines,
        )
        self.add(stage, spikes=rates, spike_rates=rates_by_setting(rates))
        arms = designed["arm"].unique(maintain_order=True).to_list()
        if compare:
            comparisons, verdicts = compare_arms(trials, rates, self._baseline(stage, arms))
            self.add(stage, comparisons=comparisons, verdicts=verdicts, learning_rates=learning_rate_losses(trials))
        elif len(arms) > 1:
            self.caveats.append(f"The arms of {stage} are not compared, since ASHA chose which runs were finished.")

    def add_exponents(self, stage: str, sketches: pl.DataFrame) -> None:
        """`sketches` has source, replicate, d, p, n and epsilon, and perhaps method, m and trial_id."""
        points = choose_points(
            sketches.select(
                optional(sketches, "trial_id", pl.String()),
                "source",
                optional(sketches, "method", pl.String()).fill_null("unnamed"),
                *("replicate", "d", "p", "n"),
                optional(sketches, "m", pl.Float64()),
                pl.col("epsilon").cast(pl.Float64),
            ).drop_nulls(KEYS)
        )
        self.add(stage, exponents=fit_exponents(points), exponent_points=points.drop("widened"))
