"""Trials that run out of something, and bugs that all of them have."""

import pytest
from harness import ON_SLURM

import sweeplab
from sweeplab.cluster import memory, ranks

HUNGRY = """
    import time

    def f(context, megabytes: int = 0, seconds: float = 0):
        if context.rank == context.world_size - 1:
            held = b"x" * (megabytes << 20)
            time.sleep(3 if held else seconds)
"""


def test_resume_raises_only_what_ran_out_and_only_to_the_cap(project, slurm):
    stages = """
        stages.big = { job = "jobs:f", grid.megabytes = [0, 350, 900], resources = { memory = "300M", nodes = 2 } }
        stages.slow = { job = "jobs:f", grid.seconds = [0.1, 8], resources = { memory = "300M", time = "7s" } }
    """
    project.define(HUNGRY, stages)
    site = project.write("site.toml", 'max_memory = "550M"')
    output = project.submit("--on", "slurm", "--site", site, "--wait", code=1)
    assert "2 failed in big" in output and "out of memory" in output and project.counts() == {"done": 2, "failed": 3}

    output = project.run("resume", "out", code=1)
    assert "big: 2 of its trials ran out of memory at 300M, so resources.memory is raised to 550M." in output
    assert "slow: 1 of its trials ran out of time at 7s, so resources.time is raised to 14s." in output
    scripts = {s: next(project.folder.glob(f"submissions/0002/workers/{s}/*.sh")).read_text() for s in ("big", "slow")}
    assert "--mem=550M" in scripts["big"] and "--time" not in scripts["big"] and "--mem=300M" in scripts["slow"]
    assert project.counts() == {"done": 4, "failed": 1}
    assert "no more than 550M is to be had" in project.run("plan", "study.toml", "--dir", "out", "--site", site)

    project.write("study.toml", stages.replace('"300M", nodes', '"1200M", nodes'))
    assert "raised" not in project.submit(*ON_SLURM, "--wait")


def test_memory_is_raised_from_the_sites_default(project, slurm):
    project.define("def f(): raise MemoryError", 'stages.a.job = "jobs:f"')
    project.submit(*ON_SLURM, "--wait", code=1)
    assert "at 500M, so resources.memory is raised to 1000M" in project.run("plan", "study.toml", "--dir", "out")


def test_a_sigkill_is_put_down_to_memory_only_if_the_kernel_counted_one():
    class Killed:
        exitcode, join = -9, id

    assert ranks._cause_of_death(Killed(), memory.kernel_kills() - 1)[1] == "memory"
    assert ranks._cause_of_death(Killed(), memory.kernel_kills())[1] is None


BUGGY = """
    import time

    def f(x: int):
        if x < {}:
            raise ValueError(f"x is {{x}}")
        time.sleep({})
"""
GRID = '[stages.a]\njob = "jobs:f"\ngrid.x = {{ range = [0, {}] }}\n'


@pytest.mark.parametrize("on", ["local", "slurm"])
def test_a_bug_in_every_trial_stops_the_stage(project, request, on):
    options = request.getfixturevalue("slurm") and (*ON_SLURM, "--wait") if on == "slurm" else ("--workers", "2")
    project.define(BUGGY.format(500, 0), GRID.format(500))
    assert "a was stopped, since 8 trials" in project.submit(*options, code=1)
    (cause,) = sweeplab.load(project.folder).status().failures
    assert cause.error.startswith("ValueError: x is") and 8 <= cause.trials < 250
    project.write("jobs.py", BUGGY.format(0, 0))
    assert "was stopped" not in project.run("resume", "out")


def test_a_bad_corner_does_not_even_if_it_comes_first_and_fails_faster(project):
    project.define(BUGGY.format(20, 0.3), GRID.format(30))
    project.submit("--workers", "4", code=1)
    assert project.counts() == {"done": 10, "failed": 20}
    assert "was stopped" not in project.run("resume", "out", code=1)


def test_keep_going_runs_every_trial(project):
    project.define(BUGGY.format(30, 0), GRID.format(30) + "keep_going = true")
    project.submit(code=1)
    assert project.counts() == {"failed": 30}


def test_a_crash_among_very_short_trials_is_put_down_to_the_right_one(project):
    code = """
        import os, time

        def f(x: int):
            with open("ran", "a") as file:
                print(x, file=file)
            if x % 500 == 123:
                os.abort() if x % 1000 == 123 else 1 / 0
            if x % 500 == 400:
                time.sleep(0.1)
    """
    project.define(code, GRID.format(2000))
    project.submit(code=1)
    assert set(range(2000)) - set(project.results()["x"]) == {123, 623, 1123, 1623}
    assert sorted(map(int, project.lines("ran"))) == list(range(2000))
