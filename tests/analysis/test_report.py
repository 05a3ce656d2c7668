import base64
import re
import shutil
import xml.etree.ElementTree as ET

import numpy as np
import polars as pl
import pytest
from harness import unavailable

from sweeplab import BadInput
from sweeplab.analysis import reading
from sweeplab.analysis.reading import study_file
from sweeplab.analysis.report import write_report
from sweeplab.analysis.study import Choices

SKETCHES = "d,p,n,epsilon\n" + "".join(f"4,1,{n},{1 / n}\n" for n in (32, 64, 128, 256))


def test_a_users_own_job_is_analyzed_and_their_text_stays_text(project):
    code = """
        import random

        def f(context, seed: int, label: str, spiky: bool = False):
            random.seed(seed)
            for step in range(240):
                context.log(step=step, loss=random.random() + 100 * (spiky and step == 120))
            if seed == 2:
                raise RuntimeError
    """
    arms = """arms = { '<script>$\\x{$' = { label = "a", spiky = true }, calm = { label = "b" } }"""
    project.define(code, f'name = "<b>"\n[stages.a]\njob = "jobs:f"\ngrid.seed = [0, 1, 2]\n{arms}')
    project.submit(code=1)
    output = project.run("analyze", "out", "--out", "report")
    assert output.startswith("2 of the 6 trials of a have no result") and "too few seeds" in output

    spikes = pl.read_parquet(project.root / "report/spikes.parquet").filter(detector="sigma")
    assert spikes["spikes", "eligible_steps", "window"].rows() == [(1, 220, 20), (0, 220, 20)] * 2
    page = (project.root / "report/report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page and "http" not in page
    figure = ET.fromstring(base64.b64decode(re.search('base64,([^"]+)', page)[1]))
    assert "arm=<script>$\\x{$" in figure.itertext()


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.arrow"])
def test_a_table_from_elsewhere(project, name):
    table = pl.read_csv(SKETCHES.encode())
    {"t.csv": table.write_csv, "t.parquet": table.write_parquet, "t.arrow": table.write_ipc}[name](project.root / name)
    assert "d=4, p=1: -1.00" in project.run("analyze", name)
    assert pl.read_parquet(project.root / "t-analysis/exponents.parquet")["slope"].item() == pytest.approx(-1)


def test_a_csv_as_a_spreadsheet_saves_it(tmp_path):
    saved = SKETCHES.upper().replace(",", ", ").replace("\n", "\r\n") + ",,,\r\n"
    (tmp_path / "t.csv").write_bytes(saved.encode("utf-8-sig"))
    assert study_file(tmp_path / "t.csv").tables["exponents"]["slope"].item() == pytest.approx(-1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SKETCHES.replace(",", ";"), "with commas between cells"),
        ("My results\n" + SKETCHES, "first row"),
        (SKETCHES + '4,1,512,"0,002"', "row 5 below the header: '0,002' is not a number"),
        ("trial_id,step,loss\na,1,2\na,1,3", "has step 1 twice"),
        ("trial_id,step,loss\na,1,2\n,2,3", "lacks one of trial_id, step"),
        ("d,p,n,epsilon\n", "no rows"),
        ("trial_id,step,loss,Loss\na,1,2,3", "two columns are called loss"),
    ],
)
def test_a_csv_that_cannot_be_read_rightly_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(BadInput, match=message):
        study_file(tmp_path / "t.csv")


def logs(seeds=8, steps=400):
    """As another trainer might write them: the arm `wild` has five planted spikes in each run."""
    random, frames = np.random.default_rng(0), []
    for arm in ("calm", "wild <img src=x onerror=alert(1)> 学"):
        for seed in range(seeds):
            norm = random.uniform(1, 2, steps)
            norm[100::60] += 50 * (arm != "calm")
            columns = {"Run": f"{arm}{seed}", "arm": arm, "seed": seed, "it": 10 * np.arange(steps), "grad/norm": norm}
            frames.append(pl.DataFrame(columns | {"loss": np.linspace(5, 2, steps) + random.normal(0, 0.01, steps)}))
    return pl.concat(frames)


MAPPED = {"trial_id": "run", "step": "it", "grad_norm": "grad/norm"}


def test_unsorted_logs_with_gaps_under_other_names(project, monkeypatch):
    table, holes = logs(), pl.col("it") % 70 == 10
    table = table.with_columns(
        pl.when(holes).then(np.nan).otherwise("loss").alias("loss"), pl.when(pl.col("it") != 30).then("grad/norm")
    )
    table.filter(pl.col("it") < 3980).sample(fraction=1, shuffle=True, seed=0).write_csv(project.root / "t.csv")
    output = project.run("analyze", "t.csv", *(f"--column={ours}={theirs}" for ours, theirs in MAPPED.items()))
    assert "harms, since it spikes more" in output and "0 of 8 diverged" in output
    steps = pl.read_parquet(project.root / "t-analysis/spike_steps.parquet").filter("sigma", signal="grad_norm")
    assert sorted(steps["step"]) == sorted([1000, 1600, 2200, 2800, 3400] * 8)

    monkeypatch.setattr(reading, "ROWS_AT_ONCE", 1000)
    assert (
        study_file(project.root / "t.csv", Choices(columns=MAPPED))
        .tables["spikes"]
        .equals(pl.read_parquet(project.root / "t-analysis/spikes.parquet"))
    )
    assert "Did you mean 'grad/norm'" in project.run("analyze", "t.csv", "--column", "grad_norm=gradnorm", code=2)


def test_any_job_gets_its_best_setting_and_its_cost(project):
    code = """
        def f(x: float, seed: int, y: int):
            return {"score": float("nan") if (x, seed) == (4, 0) else x - abs(y - 2) + seed / 100, "other": -x}
    """
    project.define(
        code,
        'stages.a = { job = "jobs:f", resources.cpus = 2, grid = { x = [1, 2, 3, 4], y = [1, 2, 3], seed = [0, 1] } }',
    )
    project.submit()
    output = project.run("analyze", "out")
    assert "highest score\n  x=3.0, y=2: 3.005 [2.941, 3.069] over 2 seeds" in output and "edge" not in output
    cost = pl.read_parquet(project.folder / "analysis/cost.parquet")
    assert cost["cpu_hours"].item() == pytest.approx(2 * project.results()["trial_seconds"].sum() / 3600)
    assert "edge of the grid in x" in project.run("analyze", "out", "--minimize", "other")


def test_the_report_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        unavailable("chromium is not installed")
    logs().write_parquet(tmp_path / "t.parquet")
    report, requests = write_report(study_file(tmp_path / "t.parquet", Choices(columns=MAPPED)), tmp_path), []
    with sync_playwright() as playwright:
        quiet = [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(
            viewport={"width": 500, "height": 800}
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        assert page.evaluate("document.documentElement.scrollWidth") <= 500
        assert "wild <img src=x onerror=alert(1)> 学" in page.inner_text("table")
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert [path.read_bytes()[:4] for path in tmp_path.glob("figures/*.pdf")] == [b"%PDF"] * 3
