import random

import pytest
from harness import eventually
from polars import col

import sweeplab
from sweeplab.analysis.reading import study_sweep
from sweeplab.cluster.asha import Judge

CODE = """
    import time
    from pathlib import Path

    def descend(context, level: float, kind: str = "plain"):
        for step in range(1, 41):
            while level == 2 and Path("hold").exists():
                time.sleep(0.02)
            try:
                context.log(step=step, loss=level + 1 / step)
            finally:
                if step % 5 == 0:
                    with context.checkpoint():
                        pass
        return {"valid_loss": level}
"""
STAGE = '[stages.a]\njob = "jobs:descend"\ngrid.level = {}\n'
ASHA = 'asha = { metric = "loss", mode = "min", grace = 5, reduction = 2, max_step = 40 }\n'


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stopped_trial_keeps_its_rows_and_never_passes_for_a_full_one(project, ranks):
    stage = STAGE.format([1, 3, 0.5]) + f"resources.ranks = {ranks}\n"
    project.define(CODE, stage + ASHA)
    assert "ASHA stopped 1 early" in project.submit("--workers", "1")
    rows = project.results()["level", "valid_loss", "trial_stopped_step"].rows()
    assert rows == [(1, 1, None), (3, None, 5), (0.5, 0.5, None)]
    assert project.results("a", "steps").filter(level=3)["step"].to_list() == [1, 2, 3, 4, 5]
    project.write("study.toml", stage)
    project.submit()
    assert project.results()["valid_loss"].to_list() == [1, 3, 0.5] and "trial_stopped_step" not in project.results()


def test_the_history_outlives_a_cancel_and_a_change_of_backend(project, sealed):
    project.define(CODE, STAGE.format([1, 2, 0.5]) + ASHA)
    project.write("hold", "")
    project.start_submit("--workers", "1")
    eventually(lambda: list(project.folder.glob("results/*.parquet")))
    project.run("cancel", "out")
    (project.root / "hold").unlink()
    project.run("resume", "out", "--on", "ray", "--workers", "1")
    assert project.results()["trial_submission", "trial_stopped_step"].rows() == [(1, None), (2, 5), (2, None)]


def test_stopped_trials_are_kept_out_of_spike_rates_and_arms_are_not_compared(project):
    project.define(CODE, STAGE.format([1, 3]) + ASHA + 'arms = { baseline = {}, other = { kind = "other" } }')
    sweep = sweeplab.submit(project.file, workers=1, quiet=True)
    study, whole = study_sweep(sweep.folder), sweep.results().filter(col("trial_stopped_step").is_null())
    assert whole.height == 2 and set(study.tables["spikes"]["trial_id"]) == set(whole["trial_id"])
    assert "verdicts" not in study.tables and study.tables["cost"]["trials"].item() == 4
    assert study.tables["means"]["stopped", "broken"].rows() == [(0, 0), (0, 0), (1, 0), (1, 0)]
    assert "ASHA stopped 2 of the 4" in study.caveats[0] and "are not compared" in study.caveats[-1]


def test_a_misspelt_metric_is_pointed_out(project):
    project.define(CODE, STAGE.format([1, 3]) + ASHA.replace('"loss"', '"los"'))
    assert "logged no step with 'los'" in project.submit()


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_verdicts_are_those_of_ray_tune(project, mode):
    from types import SimpleNamespace

    from ray.tune.schedulers import ASHAScheduler

    project.define(CODE, STAGE.format([1]) + ASHA.replace("min", mode).replace("reduction = 2", "reduction = 3"))
    folder = sweeplab.submit(project.file, quiet=True).folder
    for file in folder.rungs.iterdir():
        file.unlink()
    judge, draw = Judge(folder, folder.submission(1), "a"), random.Random(0).random
    tune, survivors = ASHAScheduler("step", "loss", mode, max_t=40, grace_period=5, reduction_factor=3), 0
    for trial in (SimpleNamespace(trial_id=str(index)) for index in range(200)):
        tune.on_trial_add(None, trial)
        for rung in (5, 15):
            goes_on = judge.goes_on(trial.trial_id, rung, value := draw())
            assert goes_on == (tune.on_trial_result(None, trial, {"step": rung, "loss": value}) == "CONTINUE")
            if not goes_on:
                break
        survivors += goes_on
    assert 10 < survivors < 40 and not judge.goes_on("diverged", 5, float("nan"))
