"""Writing a study out: its Parquet tables, its figures, and one HTML page that needs nothing else."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

import jinja2

from sweeplab.analysis.findings import sections
from sweeplab.analysis.plots import sketches, stability
from sweeplab.analysis.plots.canvas import Plot, as_file, style
from sweeplab.analysis.runs import MOMENT
from sweeplab.analysis.study import Study
from sweeplab.sweep.export import export

TABLES = (
    *("verdicts", "comparisons", "spikes", "spike_rates", "spike_steps", "runs", "learning_rates"),
    *("exponents", "exponent_points", "compression", "generalization", "generalization_trials"),
    *("best", "means", "cost"),
)
NOTHING = "There is nothing to analyze yet: no trial has finished."
IMAGE_BYTES = 4_000_000  # In the page. Any figure beyond that is only a file beside it.
_WRITTEN = ".written"  # Lists the figures, so that those of an earlier analysis can be told from the user's files.


def _plots(study: Study, stage: str, table: str) -> Iterator[Plot]:
    frame = study.of(stage, table)
    if table == "spike_rates":
        runs, outlines = study.of(stage, "runs"), study.of(stage, "outlines")
        yield stability.spike_rates(frame, study.of(stage, "spikes"))
        if outlines.height:
            yield from stability.curves(runs, outlines, study.of(stage, "spike_steps"))
            if MOMENT in outlines["signal"]:
                yield stability.moments(runs, outlines)
    elif table == "learning_rates":
        yield stability.learning_rates(frame)
    elif table == "exponents":
        yield from sketches.exponents(frame, study.of(stage, "exponent_points"))
    elif table == "compression":
        yield from sketches.frontier(frame)


class _Figures:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._room, self._list = folder, IMAGE_BYTES, folder / _WRITTEN
        for name in self._list.read_text(encoding="utf-8").splitlines() if self._list.exists() else ():
            (folder / Path(name).name).unlink(missing_ok=True)
        self._list.write_text("")

    def add(self, stage: str, plot: Plot) -> tuple[str | None, str, str]:
        """The image for the page, if there is room; the caption; and the name of its PDF."""
        name = re.sub(r"[^\w.-]", "_", f"{stage}-{plot.name}.pdf")
        with self._list.open("a", encoding="utf-8") as file:
            print(name, file=file)
        (self._folder / name).write_bytes(as_file(plot.figure, "pdf"))
        image = base64.b64encode(as_file(plot.figure, "svg")).decode()
        self._room -= len(image) * (fits := len(image) <= self._room)
        return image if fits else None, plot.caption, name


def write_report(study: Study, out: Path) -> Path:
    """Returns the path of the page."""
    figures = _Figures(out / "figures")
    for name in TABLES:
        if name in study.tables:
            export(study.tables[name], out / f"{name}.parquet")
        else:  # One from an earlier analysis would pass for part of this one.
            (out / f"{name}.parquet").unlink(missing_ok=True)
    with style():
        illustrated = [
            (stage, section, [figures.add(stage, plot) for plot in _plots(study, stage, table)])
            for stage, table, section in sections(study)
        ]
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page, tables = out / "report.html", [name for name in TABLES if name in study.tables]
    page.write_text(
        template.render(study=study, sections=illustrated, tables=tables, nothing=NOTHING), encoding="utf-8"
    )
    return page
