"""The limits and habits of real clusters."""

import os
import signal
import subprocess

import pytest
import walk
from harness import COMMAND, ON_SLURM, REPOSITORY, eventually, squeue

from sweeplab.cluster.slurm.site import Site
from sweeplab.sweep.settings import read_settings

HELD = ("--on", "slurm", "--site", "held.toml")


def limit_submitted_jobs(most):
    subprocess.run(["sacctmgr", "--immediate", "modify", "user", "root", "set", f"MaxSubmitJobs={most}"], check=True)
    show = ["scontrol", "show", "assoc_mgr", "users=root", "flags=assoc"]
    eventually(lambda: f"MaxSubmitJobs={most}(" in subprocess.check_output(show, text=True))


def test_limits_on_arrays_and_on_submitted_jobs(project, strict_slurm):
    walk.define(project, 12)
    project.write("held.toml", "sbatch.hold = true")
    assert "arrays hold 6 jobs" in project.submit(*HELD, "--workers", "12") and len(squeue()) == 12
    assert "a: 6 of its jobs pending, for the reason JobHeld" in project.run("status", "out")
    project.run("cancel", "out")

    limit_submitted_jobs(3)
    assert "room for 3 more" in project.run("resume", "out") and len(squeue()) == 3
    assert project.counts() == {"queued": 24}
    assert "AssocMaxSubmitJobLimit" in project.run("submit", "study.toml", *HELD, code=2)
    project.run("cancel", "out")

    limit_submitted_jobs(1)
    project.write("hold", "")
    assert "Left to submit: 12 of b" in project.run("resume", "out", *ON_SLURM, code=1)
    walk.release(project)
    eventually(lambda: not squeue())
    project.run("resume", "out", "--wait")
    walk.assert_undisturbed(project, 12)


def test_a_silent_controller(project, strict_slurm):
    walk.define(project)
    walk.hold(project, *ON_SLURM).wait()
    controller = int((strict_slurm / "slurmctld.pid").read_text())
    os.kill(controller, signal.SIGSTOP)
    try:
        status, resume = project.start("status", "out"), project.start("resume", "out")
        assert "may not be" in status.communicate()[0]
        assert "may still be running" in resume.communicate()[0] and resume.returncode == 2
    finally:
        os.kill(controller, signal.SIGCONT)
    walk.release(project)
    project.run("status", "out", "--watch")
    walk.assert_undisturbed(project)


def test_submitting_from_inside_another_job(project, slurm):
    walk.define(project, resources='memory = "700M", cpus = 2')
    outer = ["srun", "--mem-per-cpu=300M", "--cpu-bind=mask_cpu:0x1", "--gres=gpu:1"]
    subprocess.run([*outer, COMMAND, "submit", "study.toml", "--dir", "out", *ON_SLURM], cwd=project.root, check=True)
    project.run("status", "out", "--watch")
    walk.assert_undisturbed(project)


# Each trial returns only once all have started, so they must run at the same time.
TOGETHER = """
    import os, time
    from pathlib import Path
    import sweeplab

    def f(x: int, of: int):
        Path(f"started-{x}").touch()
        while len(list(Path().glob("started-*"))) < of:
            time.sleep(0.02)
        names = {"job": "SLURM_JOB_ID", "gpus": "CUDA_VISIBLE_DEVICES", "blas": "OPENBLAS_NUM_THREADS"}
        return {column: os.environ.get(name) for column, name in names.items()}

    @sweeplab.job(distributed=True)
    def g(context, x: int, of: int):
        import torch, torch.distributed as dist

        dist.init_process_group("gloo", store=_store(context), rank=context.rank, world_size=2)
        row = f(x, of)
        dist.all_reduce(total := torch.tensor([x]))
        return row | {"total": int(total)}

    def _store(context):
        import socket, torch.distributed as dist

        place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        listener = socket.create_server(place).detach() if context.rank == 0 else None
        return dist.TCPStore(*place, 2, is_master=context.rank == 0, master_listen_fd=listener)
"""


def together(project, job, count, resources):
    stage = (
        f'job = "jobs:{job}", params.of = {count}, grid.x = {{ range = [0, {count}] }}, resources = {{ {resources} }}'
    )
    project.define(TOGETHER, f"stages.a = {{ {stage} }}")


@pytest.mark.parametrize(("gpus", "seen"), [(1, "ab"), (0.5, "abab")])
def test_trials_share_a_job_and_its_gpus(project, slurm, gpus, seen):
    together(project, "f", len(seen), f"gpus = {gpus}")
    # Sites with MIG hand out UUIDs, and this line stands in for that.
    project.write("prolog.sh", "#!/bin/sh\necho export CUDA_VISIBLE_DEVICES=GPU-a,GPU-b").chmod(0o755)
    project.write("site.toml", """gpus_per_job = 2\nsetup = ['export SLURM_TASK_PROLOG="$PWD/prolog.sh"']""")
    project.submit("--on", "slurm", "--site", "site.toml", "--wait")
    rows = project.results()
    assert rows["gpus"].to_list() == [f"GPU-{name}" for name in seen]
    assert rows["job"].n_unique() == 1 and {*rows["blas"]} == {"1"}
    assert "--gpus-per-node=2" in next(project.folder.glob("submissions/0001/workers/a/*.sh")).read_text()


def test_two_multi_rank_trials_on_one_node(project, slurm):
    together(project, "g", 2, "ranks = 2")
    project.write("site.toml", 'sbatch.nodelist = "n1"')
    project.submit("--on", "slurm", "--site", "site.toml", "--wait")
    assert project.results()["total"].to_list() == [0, 2] and project.results()["job"].n_unique() == 2


def test_downloads_happen_once_and_at_submission(project):
    code = """
        import os, sweeplab

        def download(name):
            with open("fetched", "a") as file:
                print({"a": "a", "b": "b"}[name], "RANK" in os.environ, file=file)

        @sweeplab.job(fetch={"model": download})
        def f(model: str, seed: int): ...
    """
    stage = 'stages.a = {{ job = "jobs:f", grid = {{ model = {}, seed = [0, 1] }} }}'
    project.define(code, stage.format(["nope"]))
    assert "'nope' could not be fetched" in project.submit(code=2) and not project.folder.exists()
    project.write("study.toml", stage.format(["a", "b"]))
    project.run("plan", "study.toml", "--on", "local")
    project.submit()
    assert project.lines("fetched") == ["a False", "b False"]


@pytest.mark.parametrize(("name", "gpus", "flag"), [("cpu", 0, "--mem-per-cpu=1024M"), ("gpu", 1, "--gres=gpu:a100:4")])
def test_the_example_site_files(project, name, gpus, flag):
    site = REPOSITORY / "slurm" / f"{name}-cluster.toml"
    together(project, "f", 40, f'gpus = {gpus}, memory = "1G"')
    script = project.run("plan", "study.toml", "--site", site, env={"PATH": "/nowhere"})
    assert flag in script and f"--partition={read_settings(site, Site).partition}" in script
