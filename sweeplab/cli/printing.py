"""How status, results and findings look in a terminal."""

import datetime
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

    from sweeplab.analysis.study import Study
    from sweeplab.cluster.cost import Cost
    from sweeplab.sweep.folder import Folder
    from sweeplab.sweep.status import Status

MOST_CAUSES = 10
MOST_LINES = 40
MOST_FINDINGS = 100


def _by_stage(columns: Sequence[str], rows: Mapping[str, Sequence[object]]) -> None:
    width = max(map(len, ["stage", *rows]))
    for name, cells in [("stage", columns), *rows.items()]:
        print(
            name.ljust(width),
            *(f"{cell:>{max(8, len(column) + 1)}}" for cell, column in zip(cells, columns, strict=True)),
        )


def _hours(hours: float | None) -> str:
    return "?" if hours is None else f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def plan(cost: "Cost") -> None:
    for name, script in cost.scripts.items():
        print(f"== the sbatch script of {name}", script, sep="\n")
    _by_stage(
        ["trials", "reused", "under way", "new", "jobs", "at a time", "CPU-hours", "GPU-hours"],
        {
            name: [s.trials, s.reused, s.under_way, s.new, s.jobs, s.at_once, _hours(s.cpu_hours), _hours(s.gpu_hours)]
            for name, s in cost.stages.items()
        },
    )
    sources = {
        "measured": "go by the trials that have finished",
        "limit": "are an upper bound, from resources.time",
        "typical": "go by the job's typical length",
        None: "are unknown. Set resources.time, or let a trial finish",
    }
    for name, stage in cost.stages.items():
        if stage.new:
            print(f"The hours of {name} {sources[stage.hours_from]}.")
    print(*cost.notes, "Nothing was queued.", sep="\n")


def status(found: "Status", folder: "Folder") -> None:
    from sweeplab.sweep.status import STATES

    columns = ("total", *STATES)
    _by_stage(columns, {name: [counts[column] for column in columns] for name, counts in found.stages.items()})
    for trial in [trial for trial in found.trials if trial.step is not None][:MOST_LINES]:
        loss = "" if trial.loss is None else f", loss {trial.loss:.4g}"
        print(f"{trial.stage}: {trial.trial} is at step {trial.step:,}{loss}")
    for wait in found.waits:
        print(f"{wait.stage}: {wait.jobs:,} of its jobs pending, for the reason {wait.reason}")
    for name, seconds in found.seconds_left.items():
        queue = "" if found.stages[name].running else ", once it starts"
        print(f"{name}: about {datetime.timedelta(seconds=round(seconds))} left{queue}")
    for cause in found.failures[:MOST_CAUSES]:
        print(f"{cause.trials:,} failed in {cause.stage}, such as {cause.example}: {cause.error[:300]}")
    if len(found.failures) > MOST_CAUSES:
        print(f"There are {len(found.failures) - MOST_CAUSES:,} more causes: --json lists them all.")
    for note in found.notes:
        print(note)
    if found.finished:
        print(f"Every trial is done. Next: sweeplab results {folder.argument}")
    elif found.failed or found.blocked or found.todo:
        print(f"To see what happened: sweeplab logs {folder.argument}")
        print(f"To run what is left:  sweeplab resume {folder.argument}")


def table(frame: "pl.DataFrame") -> None:
    import polars as pl

    most = MOST_LINES if sys.stdout.isatty() else frame.height  # A pipe gets every row.
    with pl.Config(tbl_rows=most, tbl_cols=-1, tbl_width_chars=-1, fmt_str_lengths=60) as config:
        config.set_tbl_formatting("NOTHING").set_tbl_hide_column_data_types().set_tbl_hide_dataframe_shape()
        print(frame)
    if frame.height > most:
        print(f"{most} of {frame.height:,} rows are shown: --out writes them all.")


def results(stage: str, rows: "pl.DataFrame", params: "pl.DataFrame", varied: list[str]) -> None:
    """A stage's rows, without the bookkeeping, the empty columns and the parameters that are always the same."""
    fixed = {c.name for c in params.iter_columns() if c.n_unique() == 1 and not c.is_null().all()}
    shown = [
        column.name
        for column in rows.iter_columns()
        if column.name in ("trial_id", "trial_in_grid", *varied)
        or not (column.name in fixed or column.name.startswith("trial_") or column.is_null().all())
    ]
    print(f"{stage}: {rows.height:,} rows")
    if rows.height:
        table(rows[shown])


def findings(study: "Study") -> None:
    from sweeplab.analysis.findings import sections
    from sweeplab.analysis.report import NOTHING

    for caveat in study.caveats if study.tables else [*study.caveats, NOTHING]:
        print(caveat, end="\n\n")
    for stage, _, section in sections(study):
        lines = [f"{name}: {text}".replace("\n", "\n    ") for name, text in section.lines[:MOST_FINDINGS]]
        more = ["and more in the report"] * (len(section.lines) > MOST_FINDINGS)
        print(f"{stage}: " * bool(stage) + section.title, *lines, *more, *section.notes, sep="\n  ", end="\n\n")
    if study.tables:
        print("Figures in brackets are 95% intervals.")
