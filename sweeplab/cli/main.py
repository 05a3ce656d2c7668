"""The commands. Each imports what it needs only when it runs, which keeps `--help` and `status` quick."""

import contextlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import sweeplab
from sweeplab.cli import printing
from sweeplab.jobs import studies
from sweeplab.sweep.errors import BadInput

if TYPE_CHECKING:
    from sweeplab.api import Sweep

UNFINISHED, BAD_INPUT = 1, 2

app = typer.Typer(
    help="Submit a grid to SLURM, resume it, and analyze the results tables.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

SweepFolder = Annotated[Path, Argument(metavar="DIR", help="A sweep folder.")]
_ON = Option(metavar="local|slurm|ray", help="Where to run. What does not go to SLURM runs in the foreground.")
Site = Annotated[Path | None, Option(help="The cluster's site file. With --on ray, Ray is started in a SLURM job.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="Your Ray cluster. Default: a private Ray here.")]
Workers = Annotated[int | None, Option(help="How many trials of a stage run at once.")]
SweepFile = Annotated[Path, Argument(help="A sweep file.")]
NewFolder = Annotated[Path | None, Option(help="The sweep folder. Default: sweeps/NAME beside FILE.")]
_WAIT = Option(help="On SLURM, stay and show progress until the trials have ended.")


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # As in `sweeplab logs DIR | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (BadInput, OSError) as error:
        from sweeplab.cluster.backend import NotQueued

        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(UNFINISHED if isinstance(error, NotQueued) else BAD_INPUT) from None
    except KeyboardInterrupt as interruption:
        print("\nInterrupted.", *getattr(interruption, "__notes__", []), sep="\n", file=sys.stderr)
        raise typer.Exit(UNFINISHED) from None


def _conclude(sweep: "Sweep") -> None:
    if not sweep.waited:
        print(f"Follow it with: sweeplab status {sweep.folder.argument}")
        return
    status = sweep.status()
    printing.status(status, sweep.folder)
    if not status.finished:
        raise typer.Exit(UNFINISHED)


@app.command()
@_without_tracebacks()
def demo(dir: Annotated[Path, Option(help="The sweep folder.")] = Path("sweeps/demo")) -> None:
    """Run a small real study, with no network, GPU or cluster."""
    file = studies.FOLDER / "demo.toml"
    print(f"Running {file}", flush=True)
    _conclude(sweeplab.submit(file, dir))
    print()
    analyze(dir)


@app.command()
@_without_tracebacks()
def init(
    study: Annotated[str, Argument(help=f"One of: {', '.join(studies.names())}.")],
    out: Annotated[Path | None, Option(help="The file to write. Default: STUDY.toml.")] = None,
) -> None:
    """Write a ready-made, commented sweep file."""
    written = studies.write(study, out or Path(f"{study}.toml"))
    print(f"Wrote {' and '.join(map(str, written))}. Next: sweeplab plan {shlex.quote(str(written[0]))}")


@app.command()
@_without_tracebacks()
def plan(
    file: SweepFile,
    dir: NewFolder = None,
    on: Annotated[str, _ON] = "slurm",
    site: Site = None,
    address: Address = None,
    workers: Workers = None,
) -> None:
    """Show what would run, its cost and the sbatch scripts. Queues nothing."""
    printing.plan(sweeplab.plan(file, dir, on=on, site=site, address=address, workers=workers))


@app.command()
@_without_tracebacks()
def submit(
    file: SweepFile,
    dir: NewFolder = None,
    on: Annotated[str, _ON] = "local",
    site: Site = None,
    address: Address = None,
    workers: Workers = None,
    wait: Annotated[bool, _WAIT] = False,
) -> None:
    """Run the trials that have no result and are not under way."""
    _conclude(sweeplab.submit(file, dir, on=on, site=site, address=address, workers=workers, wait=wait))


@app.command()
@_without_tracebacks()
def resume(
    dir: SweepFolder,
    on: Annotated[str | None, _ON] = None,
    site: Site = None,
    address: Address = None,
    workers: Workers = None,
    wait: Annotated[bool | None, _WAIT] = None,
) -> None:
    """Submit again all that is unfinished. Options default to the last ones."""
    _conclude(sweeplab.load(dir).resume(on=on, site=site, address=address, workers=workers, wait=wait))


@app.command()
@_without_tracebacks()
def status(
    dir: SweepFolder,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    watch: Annotated[bool, Option("--watch", help="Show progress until no trial is under way.")] = False,
) -> None:
    """Count the trials in each state, and say why any failed."""
    sweep = sweeplab.load(dir)
    found = sweep.wait() if watch else sweep.status()
    if as_json:
        print(json.dumps(found.as_dict(), indent=2))
    else:
        printing.status(found, sweep.folder)


@app.command()
@_without_tracebacks()
def logs(
    dir: SweepFolder, trial: Annotated[str | None, Argument(help="A trial's id, or how it starts.")] = None
) -> None:
    """Show a trial's output; or else that of failed and running trials, and of workers."""
    from sweeplab.cli import logs

    folder = sweeplab.load(dir).folder
    if trial is None:
        logs.overview(folder)
    else:
        logs.one_trial(folder, trial)


@app.command()
@_without_tracebacks()
def cancel(dir: SweepFolder) -> None:
    """Stop all work, letting trials save their checkpoints."""
    sweep = sweeplab.load(dir)
    print("Stopping, and waiting for checkpoints.", file=sys.stderr)
    for doubt in sweep.cancel():
        print(doubt, file=sys.stderr)
    printing.status(sweep.status(), sweep.folder)


@app.command()
@_without_tracebacks()
def results(
    dir: SweepFolder,
    stage: Annotated[str | None, Option(help="One stage. Default: all, told apart by trial_stage.")] = None,
    table: Annotated[str, Option(help="A logged table, such as steps.")] = "results",
    sql: Annotated[str | None, Option(help="A query. Its tables: results, steps, and each stage.")] = None,
    out: Annotated[Path | None, Option(help="A file to write: .parquet, .arrow or .csv.")] = None,
    everything: Annotated[bool, Option("--all", help="Include trials that have left the grid.")] = False,
) -> None:
    """Show or export the rows of finished trials."""
    from sweeplab.sweep.export import export
    from sweeplab.sweep.results import Results

    found = Results(sweeplab.load(dir).folder, everything=everything)
    if out is None and sql is None:
        for name in found.chosen(stage, table):
            printing.results(name, found.table(name, table), *found.params(name))
    else:
        frame = found.table(stage, table) if sql is None else found.query(sql, stage, table)
        if out is None:
            printing.table(frame)
        else:
            export(frame, out)
            print(f"Wrote {frame.height:,} rows to {out}")
    for caveat in found.caveats(stage):
        print(caveat, file=sys.stderr)


@app.command()
@_without_tracebacks()
def analyze(
    path: Annotated[Path, Argument(metavar="DIR|FILE", help="A sweep folder, or a table of your own.")],
    out: Annotated[Path | None, Option(help="Where to write. Default: DIR/analysis, or FILE-analysis.")] = None,
    window: Annotated[int | None, Option(min=2, help="How many steps a spike is judged against.")] = None,
    baseline: Annotated[str | None, Option(help="The arm to compare with. Default: baseline, or the first.")] = None,
    minimize: Annotated[str | None, Option(help="The column whose lowest mean is the best.")] = None,
    maximize: Annotated[str | None, Option(help="The column whose highest mean is the best.")] = None,
    column: Annotated[list[str] | None, Option(metavar="OURS=YOURS", help="For FILE, such as loss=train/loss.")] = None,
) -> None:
    """Compare arms, fit the ε-exponent and more, and write a report."""
    folder = None if path.is_file() else sweeplab.load(path).folder
    if minimize and maximize:
        raise BadInput("--minimize and --maximize both name the best setting. Give one.")
    if wrong := next((text for text in column or () if "=" not in text), None):
        raise BadInput(f"--column {wrong}: write our name and yours, as in --column loss=train/loss.")
    from sweeplab.analysis.reading import study_file, study_sweep
    from sweeplab.analysis.report import write_report
    from sweeplab.analysis.study import Choices
    from sweeplab.analysis.summaries import Goal

    goal = Goal(metric, bool(maximize)) if (metric := minimize or maximize) else None
    choices = Choices(window, baseline, goal, dict(text.split("=", 1) for text in column or ()))
    study = study_sweep(folder, choices) if folder else study_file(path, choices)
    page = write_report(study, out or (path / "analysis" if folder else path.with_name(f"{path.stem}-analysis")))
    printing.findings(study)
    print(f"Report: {page}")


@app.command()
@_without_tracebacks()
def doctor(
    site: Site = None,
    dir: Annotated[Path, Option(help="A folder on the file system that sweeps will use.")] = Path(),
    gpus: Annotated[
        int | None, Option(min=0, help="GPUs per node to try. Default: 1 if the site file names any.")
    ] = None,
) -> None:
    """Check a cluster with a tiny job, before a real sweep is risked."""
    from sweeplab.doctor import examine

    problems = 0
    for finding in examine(site, dir, gpus):
        print(f"{finding.verdict:<8}{finding.subject}: {finding.text}", flush=True)
        problems += finding.verdict == "PROBLEM"
    if problems:
        raise typer.Exit(UNFINISHED)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Some logins have an ASCII locale.
    app(prog_name="sweeplab")
