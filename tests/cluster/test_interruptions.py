"""What a real SLURM does to jobs, and which of those a sweep outlives with no help."""

import subprocess

import pytest
import walk
from harness import ON_SLURM, eventually, squeue

PREEMPT = ["srun", "--partition=high", "--nodes=2", "--exclusive", "true"]


def on_site(project, text):
    return "--on", "slurm", "--site", project.write("site.toml", text)


def finishes_by_itself(project, from_step):
    eventually(lambda: project.counts("a").get("queued") and "running" not in project.counts("a"))
    walk.release(project)
    project.run("status", "out", "--watch")
    walk.assert_undisturbed(project)
    assert project.lines("starts") == ["0 0", "1 0", f"1 {from_step}", "2 0"]


@pytest.mark.parametrize("partition", ["low", "graceful"])
def test_preemption_with_sigterm_only(project, slurm, partition):
    walk.define(project, resources="nodes = 2")
    walk.hold(project, *on_site(project, f'partition = "{partition}"'))
    subprocess.run(PREEMPT, check=True)
    finishes_by_itself(project, from_step=3)


def test_preemption_with_a_warning_signal_and_accounting(project, strict_slurm):
    walk.define(project)
    walk.hold(project, *on_site(project, 'partition = "graceful"'))
    subprocess.run(PREEMPT, check=True)
    finishes_by_itself(project, from_step=3)


def test_preemption_with_no_warning(project, slurm):
    walk.define(project)
    walk.hold(project, *ON_SLURM)
    eventually(lambda: project.counts("a").get("done"))
    for process in project.processes():  # So the first that they know of it is SLURM's SIGKILL.
        process.suspend()
    subprocess.run(PREEMPT, check=True)
    for process in project.processes():
        process.kill()
    walk.release(project)
    project.run("status", "out", "--watch")
    walk.assert_undisturbed(project)


def test_a_node_going_down(project, slurm):
    walk.define(project, resources="nodes = 2")
    project.write("deaf", "")
    walk.hold(project, *ON_SLURM)
    subprocess.run(["scontrol", "update", "nodename=n2", "state=down", "reason=test"], check=True)
    try:
        eventually(lambda: project.counts("a") == {"done": 1, "queued": 2})
        assert "a: 1 of its jobs pending, for the reason" in project.run("status", "out")
        walk.release(project)
    finally:
        subprocess.run(["scontrol", "update", "nodename=n2", "state=resume"])  # Unless it is back already.
    project.run("status", "out", "--watch")
    walk.assert_undisturbed(project)
    assert "1 2" in project.lines("starts")


def test_the_time_limit_requeues_a_job_that_made_progress_and_no_other(project, slurm):
    stuck = type(project)(project.root / "stuck")
    stuck.define("import time\ndef f(): time.sleep(600)", 'stages.a.job = "jobs:f"')
    stuck.submit(*on_site(stuck, 'max_time = "1m"'))
    walk.define(project)
    walk.hold(project, *on_site(project, 'max_time = "1m"'))
    finishes_by_itself(project, from_step=3)
    eventually(lambda: not squeue())
    assert stuck.counts() == {"todo": 1} and "reached its time limit with no trial finished" in stuck.run(
        "status", "out"
    )


def test_requeues_without_progress_are_capped(project, slurm):
    project.define(
        "import time\ndef f():\n    open('starts', 'a').write('.')\n    time.sleep(600)", 'stages.a.job = "jobs:f"'
    )
    project.submit(*on_site(project, "max_idle_requeues = 1"))
    for starts in (".", ".."):
        eventually(lambda starts=starts: project.lines("starts") == [starts])
        subprocess.run(PREEMPT, check=True)
    assert "interrupted 2 times in a row" in project.run("status", "out", "--watch")
    assert project.lines("starts") == [".."] and project.counts() == {"todo": 1}


@pytest.mark.parametrize("signal", [[], ["--signal=TERM"]])
def test_scancel_never_requeues(project, slurm, signal):
    walk.define(project)
    walk.hold(project, *ON_SLURM)
    subprocess.run(["scancel", *signal, "--state=running", "--user=root"], check=True)
    eventually(lambda: not squeue())
    assert project.counts("a") == {"done": 1, "todo": 2}
    walk.release(project)
    project.run("resume", "out", "--wait")
    walk.assert_undisturbed(project)
