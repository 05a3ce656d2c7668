import base64
import re
import xml.etree.ElementTree as ET

import polars as pl
import pytest

from sweeplab import BadInput
from sweeplab.analysis.study import study_file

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
    assert output.startswith("2 of the 6 trials of a have no result") and "Too few seeds" in output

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
        (SKETCHES.replace(",", ";"), "with commas between them"),
        ("My results\n" + SKETCHES, "first row"),
        (SKETCHES + '4,1,512,"0,002"', "row 5 below the header: '0,002' is not a number"),
        ("trial_id,step,loss\na,1,2\na,1,3", "has step 1 twice"),
        ("trial_id,step,loss\na,1,2\n,2,3", "lacks one of trial_id, step"),
        ("d,p,n,epsilon\n", "no rows"),
    ],
)
def test_a_csv_that_cannot_be_read_rightly_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(BadInput, match=message):
        study_file(tmp_path / "t.csv")
