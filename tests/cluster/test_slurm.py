import shutil
import subprocess

import pytest
from harness import ON_SLURM, eventually, squeue

# Each trial waits for the file `go`, and saves a checkpoint when it is asked to stop.
WAITER = """
    import os, time
    from pathlib import Path

    def wait(context, x: int):
        resumed = context.last_checkpoint is not None
        context.should_stop
        with open("started", "a") as file:
            print(x, file=file)
        while not Path("go").exists():
            if context.should_stop:
                with context.checkpoint():
                    return None
            time.sleep(0.02)
        if x < 0 and not Path("fixed").exists():
            raise ValueError("negative")
        return {"resumed": resumed, "version": 1}

    def child(context):
        with open("children", "a") as file:
            print(context.parent_params["x"], file=file)
"""
WAITING = '[stages.a]\njob = "jobs:wait"\ngrid.x = {}\n'
CHILDREN = '[stages.b]\njob = "jobs:child"\nafter = "a"\n'


def test_the_sbatch_script_and_what_ranks_see(project, slurm):
    code = """
        import os
        import sweeplab

        @sweeplab.job(distributed=True)
        def f(context):
            names = "SLURMD_NODENAME RANK LOCAL_RANK WORLD_SIZE CUDA_VISIBLE_DEVICES OMP_NUM_THREADS GREETING"
            (context.artifacts / str(context.rank)).write_text(" ".join(os.environ[n] for n in names.split()))
    """
    resources = 'resources = { nodes = 2, gpus = 2, cpus = 4, memory = "1G", time = "10m" }'
    project.define(code, f'name = "a $(name)"\n[stages.a]\njob = "jobs:f"\n{resources}')
    project.write(
        "site.toml",
        """
        partition = "high"
        gpu_flag = "gres"
        memory_flag = "mem-per-cpu"
        setup = ["export GREETING=hello"]
        sbatch.comment = "it's $(touch hacked) #1"
        """,
    )
    inherited = {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_NODE": "99999", "SBATCH_JOB_NAME": "other"}
    project.submit("--on", "slurm", "--site", "site.toml", "--wait", env=inherited)

    script = next(project.folder.glob("submissions/0001/workers/a/*_submission.sh")).read_text().splitlines()
    flags = [line.removeprefix("#SBATCH --") for line in script if line.startswith("#SBATCH")]
    assert [flag for flag in flags if not flag.startswith(("output=", "job-name=a___name_-1-a-", "comment="))] == [
        "cpus-per-task=4",
        "gres=gpu:2",
        "mem-per-cpu=256M",
        "nodes=2",
        "ntasks-per-node=1",
        "open-mode=append",
        "partition=high",
        "requeue",
        "signal=USR2@90",
        "time=15",
    ]
    comments = subprocess.check_output(["squeue", "--states=all", "--format=%k"], text=True).splitlines()
    assert "it's $(touch hacked) #1" in comments and not (project.root / "hacked").exists()
    assert [path.read_text() for path in sorted(project.folder.glob("artifacts/*/*/*"))] == [
        "n1 0 0 4 0,1 2 hello",
        "n1 1 1 4 0,1 2 hello",
        "n2 2 0 4 0,1 2 hello",
        "n2 3 1 4 0,1 2 hello",
    ]


def test_nothing_is_queued_twice_and_later_edits_do_not_reach_it(project, slurm):
    project.define(WAITER, WAITING.format([1, 2, 3, -4]))
    commands = [project.start_submit(*ON_SLURM) for _ in range(3)]
    assert [command.wait() for command in commands] == [0, 0, 0]
    project.write("jobs.py", WAITER.replace('"version": 1', '"version": 2'))
    eventually(lambda: project.counts() == {"running": 2, "queued": 2})
    assert "Nothing to submit" in project.run("resume", "out")
    assert len(squeue()) == 2

    shutil.copytree(project.folder, project.root / "copy")
    project.run("cancel", "copy")
    project.write("study.toml", WAITING.format([1, 2, 3, -4]) + CHILDREN)
    project.submit(*ON_SLURM)
    assert project.counts("b") == {"queued": 4}
    eventually(lambda: "(Dependency)" in squeue("%R"))

    project.write("go", "")
    project.run("status", "out", "--watch")
    assert project.counts() == {"done": 6, "failed": 1, "blocked": 1}
    assert sorted(project.lines("started")) == ["-4", "1", "2", "3"]
    assert "ValueError: negative" in project.run("logs", "out")
    project.write("fixed", "")
    project.run("resume", "out", "--wait")
    assert project.results("a")["version"].to_list() == [1, 1, 1, 2]
    assert sorted(project.lines("children")) == ["-4", "1", "2", "3"]


def test_a_job_cancelled_behind_our_back_shows_as_todo_and_resumes_locally(project, slurm):
    project.define(WAITER, WAITING.format([1, 2, 3]) + CHILDREN)
    project.submit(*ON_SLURM)
    eventually(lambda: len(project.lines("started")) == 2)
    subprocess.run(["scancel", "--user=root"], check=True)
    eventually(lambda: not squeue())
    assert project.counts() == {"todo": 6}
    project.write("go", "")
    project.run("resume", "out", "--on", "local")
    assert project.results("a")["resumed"].to_list() == [True, True, False]


def test_a_crash_on_the_second_node_fails_one_trial(project, slurm):
    code = "import os, time\ndef f(context, x: int):\n    if x == 1: os.abort() if context.rank else time.sleep(600)"
    project.define(code, '[stages.a]\njob = "jobs:f"\ngrid.x = [1, 2]\nresources.nodes = 2')
    assert "SIGABRT" in project.submit(*ON_SLURM, "--workers", "1", "--wait", code=1)
    assert project.counts() == {"done": 1, "failed": 1}


def test_without_an_answer_from_slurm_resume_refuses(project, slurm):
    project.define(WAITER, WAITING.format([1]))
    project.submit(*ON_SLURM)
    assert "may not be" in project.run("status", "out", env={"PATH": "/nowhere"})
    assert "may still be running" in project.run("resume", "out", "--on", "local", code=2, env={"PATH": "/nowhere"})


def test_a_worker_that_cannot_start_explains_itself_in_logs(project, slurm):
    project.define(WAITER, WAITING.format([1]))
    project.write("site.toml", 'setup = ["module-that-is-not-there || exit 1"]')
    project.submit("--on", "slurm", "--site", "site.toml", "--wait", code=1)
    assert project.counts() == {"todo": 1}
    assert "module-that-is-not-there: command not found" in project.run("logs", "out")


@pytest.mark.parametrize(
    ("site", "resources", "message"),
    [
        ('partition = "nope"', "", "invalid partition"),
        ("", "resources.cpus = 64", "stages.b: SLURM would not take"),
        ('partiton = "low"', "", "Did you mean 'partition'"),
        ('account = "a\\n#SBATCH --exclusive"', "", "line break"),
        ('sbatch.job-name = "mine"', "", "has to control"),
    ],
)
def test_what_slurm_would_refuse_is_refused_before_anything_is_queued(project, slurm, site, resources, message):
    project.define(WAITER, WAITING.format([1]) + CHILDREN + resources)
    project.write("site.toml", site)
    assert message in project.submit("--on", "slurm", "--site", "site.toml", code=2)
    assert not squeue() and not project.folder.exists()


def test_the_time_limit_stays_within_the_partitions(project, slurm):
    project.define(WAITER, WAITING.format([1, 2, 3, 4]) + 'resources.time = "30h"')
    project.submit(*ON_SLURM)
    assert squeue("%l") == ["2-00:00:00"] * 2
