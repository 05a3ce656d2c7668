import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import REPOSITORY, Project, eventually, squeue, unavailable
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "a user's project"
    root.mkdir()
    project = Project(root)
    yield project
    for process in project.started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def data():
    path = os.environ.get("SWEEPLAB_TEST_DATA")
    if not path or not Path(path).is_dir():
        unavailable("SWEEPLAB_TEST_DATA does not name the folder with WikiText-2 and the reference bases")
    return Path(path).resolve()


@pytest.fixture(scope="session")
def cluster():
    path = os.environ["PATH"] + ":/usr/sbin"
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(name, path=path)]:
        unavailable(f"SLURM is not installed: no {', '.join(missing)}")
    if os.geteuid():
        unavailable("starting a throw-away SLURM needs root")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        script = REPOSITORY / "slurm" / "cluster.sh"
        subprocess.run([script, "start", scratch], check=True, stdout=subprocess.DEVNULL)
        yield Path(scratch)
        subprocess.run([script, "stop", scratch], check=True)


@pytest.fixture
def slurm(cluster, monkeypatch):
    """Points SLURM's commands at the throw-away cluster, and leaves its queue empty."""
    monkeypatch.setenv("SLURM_CONF", str(cluster / "slurm.conf"))
    yield cluster
    subprocess.run(["scancel", "--user=root"], check=True)
    eventually(lambda: not squeue())
