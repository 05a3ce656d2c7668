"""kill -9 at any moment, a full disk and damaged files. One resume then gives the undisturbed results."""

import contextlib
import os
import random
import shutil
import subprocess
import time

import psutil
import pytest
import walk
from harness import ON_SLURM, eventually, squeue, unavailable


def kill_at_random(project, seed, also=()):
    chance = random.Random(seed)
    eventually(lambda: len(project.lines("starts")) > chance.randrange(4))
    for _ in range(chance.randint(1, 3)):
        time.sleep(chance.uniform(0, 0.4))
        if victims := [*project.processes(), *also]:
            with contextlib.suppress(psutil.NoSuchProcess):
                chance.choice(victims).kill()


@pytest.mark.parametrize("seed", range(4))
def test_random_kills(project, seed):
    walk.define(project, 6, f"ranks = {1 + seed % 2}")
    command = project.start("submit", "study.toml", "--dir", "out", "--workers", "2", env={"STEP_SECONDS": "0.1"})
    kill_at_random(project, seed, [command])
    command.wait()
    eventually(lambda: not project.processes())
    project.run("resume", "out")
    walk.assert_undisturbed(project, 6)


@pytest.mark.parametrize("seed", range(2))
def test_random_kills_on_slurm(project, slurm, seed):
    walk.define(project, 6, f"nodes = {1 + seed % 2}")
    project.submit(*ON_SLURM, env={"STEP_SECONDS": "0.1"})
    kill_at_random(project, seed)
    eventually(lambda: not squeue() and not project.processes())
    project.run("resume", "out", "--wait")
    walk.assert_undisturbed(project, 6)


def test_a_killed_worker_frees_its_allocation_and_status_says_so(project, strict_slurm):
    walk.define(project, resources="nodes = 2")
    walk.hold(project, *ON_SLURM)
    next(each for each in project.processes() if "sweeplab.cluster.slurm.job" in each.cmdline()).kill()
    eventually(lambda: not squeue() and not project.processes())
    assert "A worker of a ended with: " in project.run("status", "out")
    walk.release(project)
    project.run("resume", "out", "--wait")
    walk.assert_undisturbed(project)


def test_a_rank_that_holds_the_interpreter_dies_with_its_worker(project):
    code = "import ctypes\ndef f():\n    open('held', 'w').close()\n    ctypes.PyDLL(None).sleep(600)"
    project.define(code, 'stages.a.job = "jobs:f"')
    command = project.start_submit()
    eventually((project.root / "held").exists)
    psutil.Process(command.pid).children()[0].kill()
    eventually(lambda: not project.processes())
    assert "The worker of a was killed by signal 9" in command.communicate()[0]


def test_a_kill_in_the_middle_of_a_checkpoint(project):
    walk.define(project)
    project.write("die in checkpoint", "")
    assert "SIGKILL" in project.submit(code=1)
    assert "raised" not in project.run("resume", "out")
    walk.assert_undisturbed(project)
    assert project.lines("starts")[-1] == "1 2"


@pytest.mark.parametrize("where", ["submissions/0001.json", "claims/", "tables/", "results/"])
@pytest.mark.parametrize("linked", [False, True])
def test_a_kill_in_the_middle_of_a_publish(project, where, linked):
    trap = f"""
        import os
        def link(draft, target, link=os.link):
            if {linked} or {where!r} not in str(target):
                link(draft, target)
            if {where!r} in str(target):
                os.kill(os.getpid(), 9)
        os.link = link
    """
    walk.define(project)
    traps = project.write("traps/sitecustomize.py", trap).parent
    command = project.start("submit", "study.toml", "--dir", "out", env={"PYTHONPATH": str(traps)})
    assert "killed by signal 9" in command.communicate()[0] or command.returncode == -9
    project.submit()
    walk.assert_undisturbed(project)


def sbatch_wrapper(project, lines):
    """An environment in which these lines run in place of a real submission's sbatch, which they know as $real."""
    real = shutil.which("sbatch")
    script = f'#!/bin/bash\nreal={real}\n[ "$1" = --test-only ] && exec $real "$@"\n{lines}\n'
    project.write("bin/sbatch", script).chmod(0o755)
    return {"PATH": f"{project.root / 'bin'}:{os.environ['PATH']}"}


KILL_COMMAND = "kill -9 $(ps -o ppid= $PPID)"


def test_a_kill_between_sbatch_and_its_answer(project, slurm):
    walk.define(project)
    project.write("hold", "")
    project.submit(*ON_SLURM, code=-9, env=sbatch_wrapper(project, f'$real "$@"; {KILL_COMMAND}'))
    assert "to run: 3 of b" in project.run("resume", "out")
    walk.release(project)
    project.run("status", "out", "--watch")
    walk.assert_undisturbed(project)
    assert len(project.lines("starts")) == 3


def test_a_job_that_is_queued_after_its_command_died_runs_nothing_twice(project, slurm):
    walk.define(project)
    project.write("hold", "")
    project.submit(*ON_SLURM, code=-9, env=sbatch_wrapper(project, f'cp "$1" late.sh; {KILL_COMMAND}'))
    project.run("resume", "out")
    eventually((project.root / "held").exists)
    subprocess.run(["sbatch", "--wait", "late.sh"], cwd=project.root, check=True)
    walk.release(project)
    project.run("status", "out", "--watch")
    walk.assert_undisturbed(project)
    assert len(project.lines("starts")) == 3


def test_a_job_counts_when_sbatch_fails_after_queueing_it(project, slurm):
    walk.define(project)
    project.write("hold", "")
    project.submit(*ON_SLURM, env=sbatch_wrapper(project, '$real "$@" >/dev/null; echo Socket timed out >&2; exit 1'))
    walk.release(project)
    project.run("status", "out", "--watch")
    walk.assert_undisturbed(project)


def test_a_zombie_cannot_change_a_result(project):
    code = """
        import os, time
        from pathlib import Path

        def f(context):
            context.log(step=1, by=os.environ["WHO"])
            (context.artifacts / "by").write_text(os.environ["WHO"])
            while os.environ["WHO"] == "zombie" and not Path("go").exists():
                Path("held").touch()
                time.sleep(0.02)
            return {"by": os.environ["WHO"]}
    """
    project.define(code, 'stages.a.job = "jobs:f"')
    zombie = project.start("submit", "study.toml", "--dir", "out", env={"WHO": "zombie"})
    eventually((project.root / "held").exists)
    (project.folder / "submissions/0001/launched").touch()  # Now it passes for dead.
    project.run("resume", "out", env={"WHO": "heir"})
    seen = project.results()
    project.write("go", "")
    assert zombie.wait() == 0 and len(list(project.folder.glob("results/*.parquet"))) == 2
    assert project.results().equals(seen) and project.results(table="steps")["by"].to_list() == ["heir"]
    assert (project.root / seen["trial_artifacts"].item() / "by").read_text() == "heir"


@pytest.fixture
def small_disk(project):
    project.folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "small", project.folder]).returncode:
        unavailable("mounting a small file system needs root")
    yield
    subprocess.run(["umount", "--lazy", project.folder], check=True)


def test_a_full_disk(project, small_disk):
    walk.define(project)
    command = walk.hold(project)
    eventually(lambda: project.counts("a").get("done"))
    with pytest.raises(OSError, match="No space"), open(project.folder / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**16))
    walk.release(project)
    assert "filled up" in command.communicate()[0] and command.returncode == 1
    assert "No space left" in project.run("resume", "out", code=2)
    (project.folder / "filler").unlink()
    assert "filled up" in project.run("status", "out")
    project.run("resume", "out")
    walk.assert_undisturbed(project)


@pytest.mark.parametrize(
    ("pattern", "how"),
    [
        ("results/000001.parquet", "flip"),
        ("results/000001.parquet", "remove"),
        ("tables/*/*", "flip"),
        ("tables/*/*", "remove"),
    ],
)
def test_a_damaged_result_is_named_and_redone(project, pattern, how):
    walk.define(project)
    project.submit()
    file = min(project.folder.glob(pattern))
    # In a column's name, which Parquet's own checksums do not cover.
    file.write_bytes(file.read_bytes().replace(b"total", b"totem")) if how == "flip" else file.unlink()
    assert project.counts("a")["todo"] and "totem" not in project.results("a", "steps").columns
    assert all(file.name in project.run(command, "out") for command in ("status", "results", "resume"))
    assert file.name not in project.run("status", "out")
    walk.assert_undisturbed(project)


@pytest.mark.parametrize("name", ["state/0", "steps.parquet", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_gives_way_to_the_one_before(project, name):
    walk.define(project)
    walk.hold(project)
    project.run("cancel", "out")
    (file := max(project.folder.glob(f"checkpoints/*/*/{name}"))).write_text("(3, 99.0)")
    walk.release(project)
    assert f"{file} was damaged" in project.run("resume", "out")
    walk.assert_undisturbed(project)
    assert "1 2" in project.lines("starts")
