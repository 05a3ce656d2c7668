import csv
import shutil

import polars as pl
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import sweeplab
from sweeplab.sweep.ledger import Ledger, Outcome
from sweeplab.sweep.rows import to_table

JOBS = """
    import pyarrow as pa

    def parent(context, x: int, seed: int = 0, fixed: str = "=1+1"):
        for step in range(3):
            context.log(step=step, loss=x / (step + 1))
        context.log("notes", text=f"x is {x}")
        (context.artifacts / "x.txt").write_text(str(x))
        return {"x": x, "seed": seed + 100, "@cmd": "-2+3", "list": [x, x]}

    def child(context, seed: int = 5):
        x = int((context.parent_artifacts / "x.txt").read_text())
        assert x == context.parent_params["x"]
        return pa.table({"y": [x, 10 * x]}) if x == 1 else [{"y": 0.5}, {"y": 2.5, "z": "late"}]
"""
STAGES = """
    [stages.first]
    job = "jobs:parent"
    grid = { x = [1, 2], seed = [7] }

    [stages.second]
    job = "jobs:child"
    after = "first"
"""


@pytest.fixture
def sweep(project):
    project.define(JOBS, STAGES)
    return sweeplab.submit(project.file, project.folder, quiet=True)


def test_tables_hold_parameters_rows_and_bookkeeping(sweep, project):
    first, second = sweep.results("first"), sweep.results("second")
    assert first["x", "seed", "result.seed", "fixed"].rows() == [(1, 7, 107, "=1+1"), (2, 7, 107, "=1+1")]
    assert {"trial_id", "trial_seconds", "trial_code"} <= {*first.columns} and "result.x" not in first
    assert [(project.root / path / "x.txt").read_text() for path in first["trial_artifacts"]] == ["1", "2"]
    assert second["x", "first.seed", "seed", "y", "z"].rows() == [
        (1, 7, 5, 1, None),
        (1, 7, 5, 10, None),
        (2, 7, 5, 0.5, None),
        (2, 7, 5, 2.5, "late"),
    ]
    assert sweep.results()["trial_stage"].to_list() == ["first"] * 2 + ["second"] * 4
    assert sweep.results(table="steps").filter(x=2)["loss"].to_list() == [2, 1, 2 / 3]
    assert sweep.results("first", "notes")["text"].to_list() == ["x is 1", "x is 2"]
    sql = "select x, max(loss) as worst from steps where trial_id in (select trial_id from first) group by x order by x"
    assert sweep.results(sql=sql).rows() == [(1, 1), (2, 2)]

    for arguments, message in [(["--stage", "frist"], "'first'"), (["--table", "step"], "'steps'")]:
        assert f"Did you mean {message}" in project.run("results", "out", *arguments, code=2)
    assert "The tables are" in project.run("results", "out", "--sql", "select nothing from results", code=2)
    assert ".parquet or .arrow or .csv" in project.run("results", "out", "--out", "table.xlsx", code=2)


def test_exports_open_elsewhere_and_text_stays_text(sweep, project):
    for name in ("t.parquet", "t.arrow", "t.csv"):
        project.run("results", "out", "--stage", "first", "--out", name)
    assert pq.read_table(project.root / "t.parquet")["fixed"].to_pylist() == ["=1+1"] * 2
    assert pyarrow.ipc.open_file(project.root / "t.arrow").read_all()["list"].to_pylist() == [[1, 1], [2, 2]]
    row = next(csv.DictReader(project.lines("t.csv")))
    assert (row["fixed"], row["'@cmd"], row["list"], row["x"]) == ("'=1+1", "'-2+3", "[1, 1]", "1")


def test_a_late_attempt_changes_nothing(sweep):
    before = sweep.results("first"), sweep.results("first", "steps")
    steps = {"steps": to_table([{"step": 0, "loss": -1.0}])}
    zombies = [Outcome(trial, "zombie", rows=[{"x": -1}], tables=steps) for trial in before[0]["trial_id"]]
    Ledger(sweep.folder).publish(zombies, 1, "code")
    assert sweep.results("first").equals(before[0]) and sweep.results("first", "steps").equals(before[1])


def test_an_edited_grid_runs_only_its_new_trials_and_keeps_the_old(sweep, project):
    attempt = sweep.results("first").filter(x=2)["trial_attempt"].item()
    project.write("study.toml", STAGES.replace("[1, 2]", "[2, 3]"))
    assert "submit it instead" in project.run("resume", "out")
    assert "1 of first" in project.submit()
    assert sweep.results("first")["x"].to_list() == [2, 3]
    assert sweep.results("first")["trial_attempt"][0] == attempt
    everything = sweep.results("second", everything=True).group_by("x", "trial_in_grid").len().sort("x")
    assert everything.rows() == [(1, False, 2), (2, True, 2), (3, True, 2)]
    assert "Nothing to submit" in project.submit()
    assert len(sweep.folder.submissions()) == 2


def test_a_damaged_result_is_redone_in_a_folder_moved_away_from_its_project(sweep, project, tmp_path):
    before = sweep.results("second").drop(pl.selectors.starts_with("trial_"))
    moved = shutil.move(project.folder, tmp_path / "elsewhere" / "moved [1]")
    shutil.rmtree(project.root)
    part = max((moved / "results").iterdir())
    part.write_bytes(b"")
    sweep = sweeplab.load(moved, quiet=True)
    assert sweep.status().todo > 0 and str(part) in sweep.status().notes[0]
    assert sweep.resume().results("second").drop(pl.selectors.starts_with("trial_")).equals(before)
