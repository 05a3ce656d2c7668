"""Writing a study out: its Parquet tables, and one HTML page that needs nothing else."""

import base64
from collections.abc import Iterator
from pathlib import Path

import jinja2

from sweeplab.analysis.findings import Section, sections
from sweeplab.analysis.study import Study
from sweeplab.sweep.export import export

TABLES = ("spikes", "spike_rates", "exponents", "exponent_points")
NOTHING = (
    "There is nothing to analyze yet. Spike rates need finished trials that logged step with loss or grad_norm,"
    " and the ε-exponent needs rows with d, p, n and epsilon."
)


def _figures(study: Study, section: Section) -> Iterator[tuple[bytes, str]]:
    from sweeplab.analysis import plots

    frame = study.tables[section.table].filter(stage=section.stage)
    if section.table == "spike_rates":
        caption = "Black: the mean and its 95% interval. Dots: single seeds. Red crosses: seeds that diverged."
        if frame["setting"].n_unique() > plots.MOST_SETTINGS:
            caption += f" Only the first {plots.MOST_SETTINGS} settings are drawn."
        yield plots.spike_rates(frame, study.tables["spikes"].filter(stage=section.stage)), caption
        return
    sources = frame.partition_by("source")
    for fits in sources[: plots.MOST_SOURCES]:
        source = fits["source"][0]
        caption = (
            f"{source}. Solid: the fit. Dashed: the theory's slope. Dotted: sampling's. Hollow points were left out"
            " of the fit, for the reasons in exponent_points.parquet, and exact sketches are not drawn."
        )
        if len(sources) > plots.MOST_SOURCES or fits["d", "p"].n_unique() > plots.MOST_PANELS:
            caption += f" Only the first {plots.MOST_SOURCES} sources and {plots.MOST_PANELS} panels of each are drawn."
        yield (
            plots.exponents(fits, study.tables["exponent_points"].filter(stage=section.stage, source=source)),
            caption,
        )


def write_report(study: Study, out: Path) -> Path:
    """Returns the path of the page."""
    out.mkdir(parents=True, exist_ok=True)
    for name in TABLES:
        if name in study.tables:
            export(study.tables[name], out / f"{name}.parquet")
        else:  # One from an earlier analysis would pass for part of this one.
            (out / f"{name}.parquet").unlink(missing_ok=True)
    illustrated = [
        (section, [(base64.b64encode(image).decode(), caption) for image, caption in _figures(study, section)])
        for section in sections(study.tables)
    ]
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = out / "report.html"
    page.write_text(template.render(study=study, sections=illustrated, nothing=NOTHING), encoding="utf-8")
    return page
