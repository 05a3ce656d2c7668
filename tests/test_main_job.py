"""The whole path on a real two-node SLURM: submit, cancel halfway, resume, read the results and analyze them."""

import itertools
import re

import polars as pl
import pytest
from harness import ON_SLURM, eventually, squeue
from scipy import stats

STEPS = 300
LADDER = [32, 40, 51, 64]
TRAIN = """
[stages.train]
job = "train"
resources = {{ nodes = 2 }}
grid.seed = {seeds}
arms = {{ baseline = {{}}, tail = {{ regularizer.preset = "tail" }} }}

[stages.train.params]
steps = {steps}
checkpoint_every = 50
model = {{ width = 48, layers = 1, expansion = 16 }}
optimizer.lr = 0.03
deepspeed.zero_stage = 2
data = {{ train = "{text}/test.txt", valid = "{text}/valid.txt" }}
"""
SKETCH = f"""
[stages.sketch]
job = "sketch"
after = "train"
params.method = "greedy"
grid = [
    {{ d = [4, 8, 16], p = [1, 2, 3], ratio = [0.25, 0.5] }},
    {{ d = [4, 8, 16], p = [1, 2, 3], n = {LADDER} }},
]
"""
FITS = 4 * 9 * (2 + len(LADDER))


def test_submit_cancel_resume_and_analyze(project, slurm, data):
    text = data / "wikitext-2"
    project.write("study.toml", TRAIN.format(seeds=[0, 1], steps=STEPS, text=text) + SKETCH)
    project.submit(*ON_SLURM, "--workers", "1")
    assert project.counts().keys() <= {"running", "queued"} and len(squeue()) == 2

    # Cancel in the middle of the second trial, the first with the regularizer.
    eventually(lambda: project.counts("train") == {"done": 1, "running": 1, "queued": 2})
    eventually(lambda: list(project.folder.glob("checkpoints/*/*/manifest.json")))
    assert "n[1-2]" in squeue("%N")
    project.run("cancel", "out")
    assert not squeue()
    assert (project.counts("train"), project.counts("sketch")) == ({"done": 1, "todo": 3}, {"todo": FITS})
    finished = project.results("train")
    (interrupted,) = (path.name for path in (project.folder / "checkpoints").iterdir())

    assert "3 of train" in project.run("resume", "out", "--wait")
    assert project.counts() == {"done": 4 + FITS}
    train, steps, sketch = project.results("train"), project.results("train", "steps"), project.results("sketch")
    assert train["trial_attempt"][0] == finished["trial_attempt"].item()
    assert train["trial_resumes"].to_list() == [0, 1, 0, 0] and train["trial_id"][1] == interrupted
    log = project.run("logs", "out", interrupted)
    assert 50 <= int(re.search(r"continuing from the checkpoint at step (\d+)", log)[1]) < STEPS and "rank 1" in log

    # One row set for each trial.
    assert train["arm", "seed"].rows() == [("baseline", 0), ("tail", 0), ("baseline", 1), ("tail", 1)]
    assert steps["trial_id", "step"].rows() == list(itertools.product(train["trial_id"], range(1, STEPS + 1)))
    assert (train["valid_loss"] < 3).all()
    assert dict(steps.group_by("arm").agg(pl.col("penalty").min() > 0).rows()) == {"baseline": False, "tail": True}
    grid = itertools.product(["baseline", "tail"], [0, 1], [4, 8, 16], [1, 2, 3], [*LADDER, 192, 384], [768])
    assert sorted(sketch["arm", "train.seed", "d", "p", "n", "m"].rows()) == list(grid)
    assert len(list(project.folder.glob("submissions/0002/workers/*/*_submission.sh"))) == 2

    # The interrupted run is, bit for bit, the one that an undisturbed local sweep gives.
    project.write("again.toml", TRAIN.format(seeds=[0], steps=STEPS, text=text).replace("baseline = {}, ", ""))
    project.run("submit", "again.toml")
    project.run("results", "sweeps/again", "--table", "steps", "--out", "again.parquet")
    columns = ["trial_id", "step", "loss", "penalty", "grad_norm"]
    assert pl.read_parquet(project.root / "again.parquet")[columns].equals(steps.filter(trial_id=interrupted)[columns])

    output = project.run("analyze", "out")
    assert "arm=tail" in output and "too few seeds" in output
    spikes = pl.read_parquet(project.folder / "analysis/spikes.parquet")
    assert spikes.height == 4 * 2 * 2 and (spikes["eligible_steps"] == STEPS - 25).all()
    fits = pl.read_parquet(project.folder / "analysis/exponents.parquet")
    assert fits.height == 2 * 9 and fits.filter(pl.col("d") < 16, p=2)["verdict"].unique().item() == "exact"
    ladder = sketch.filter(pl.col("n") <= 64, arm="tail", d=8, p=1)
    slope = stats.linregress(ladder["n"].log(), ladder["epsilon"].log()).slope
    assert fits.filter(source="arm=tail", d=8, p=1)["slope"].item() == pytest.approx(slope) and slope < -0.5
