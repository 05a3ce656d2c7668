"""init, plan and doctor."""

import re

import pytest
import walk
from harness import ON_SLURM, SITE, eventually, squeue

import sweeplab
from sweeplab.jobs import studies


@pytest.mark.parametrize("study", studies.names())
def test_every_ready_made_study_can_be_planned_without_slurm(project, study):
    project.run("init", study)
    assert "#SBATCH" in project.run("plan", f"{study}.toml", env={"PATH": "/nowhere"})
    assert not (project.root / "sweeps").exists()


def test_init_gives_a_sweep_that_runs_and_overwrites_nothing(project):
    project.run("init", "custom", "--out", "study.toml")
    project.submit()
    assert project.counts() == {"done": 84}
    project.write("custom.py", "mine")
    assert "custom.py is there already" in project.run("init", "custom", code=2)
    assert project.lines("custom.py") == ["mine"] and not (project.root / "custom.toml").exists()
    assert "Did you mean 'custom'" in project.run("init", "costum", code=2)


def test_plan_shows_the_cost_and_the_script_that_submit_then_uses(project, slurm):
    walk.define(project, 3, 'nodes = 2, gpus = 2, cpus = 3, ranks = 1, time = "30m"')
    planned = sweeplab.plan(project.file, project.folder, site=SITE)
    first, second = planned.stages.values()
    assert (first.new, first.jobs, first.cpu_hours, first.gpu_hours) == (3, 2, 3 * 2 * 3 / 2, 3 * 2 * 2 / 2)
    assert second.cpu_hours is None and "--dependency=afterany:JOB_OF_a" in planned.scripts["b"]
    assert not squeue() and not project.folder.exists()

    project.submit(*ON_SLURM, "--wait")
    used = next(project.folder.glob("submissions/0001/workers/a/*.sh")).read_text()
    assert re.sub("job-name=.*", "", used) == re.sub("job-name=.*", "", planned.scripts["a"])
    walk.define(project, 5)
    output = project.run("plan", "study.toml", "--dir", "out")
    assert re.search(r"^a +5 +3 +0 +2 +1 +1 ", output, re.MULTILINE) and "go by the trials that have finished" in output


def test_status_estimates_the_time_left(project):
    walk.define(project)
    walk.hold(project)
    sweep = sweeplab.load(project.folder)
    eventually(lambda: sweep.status().done)
    each = project.results("a")["trial_seconds"].item()
    assert sweep.status().seconds_left == {"a": pytest.approx(each * (2 - 2 / 6))}
    assert "a: about 0:00:0" in project.run("status", "out")
    walk.release(project)


def test_doctor_passes_a_sound_cluster(project, strict_slurm):
    output = project.run("doctor", "--site", SITE)
    for line in ["arrays of up to 6", "accounting: on", "2 of 2 answered over gloo", "went on from its checkpoint"]:
        assert line in output
    assert not list(project.root.iterdir())


@pytest.mark.parametrize(
    ("site", "problem"),
    [
        ('partition = "nope"', "limits: the partition has no nodes"),
        ('constraint = "nope"', "submitting: SLURM would not take"),
        ('setup = ["module-not-there || exit 1"]', "shared folder: .* command not found"),
        ('gpu_flag = "gres"', "GPUs: .*SLURM gave GPUs 0, but torch .* finds none"),
    ],
)
def test_doctor_names_what_is_wrong(project, slurm, site, problem):
    assert re.search(f"PROBLEM {problem}", project.run("doctor", "--site", project.write("site.toml", site), code=1))
