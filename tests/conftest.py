import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import REPOSITORY, Project, eventually, squeue, unavailable
from hypothesis import settings
from namespace import attempts_to_leave, entered

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and threads that spin would starve each other.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of the many commands would compile the package again.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


def _project(root):
    root.mkdir()
    project = Project(root)
    yield project
    for process in project.started:
        process.kill()
        process.wait()


@pytest.fixture
def project(tmp_path):
    yield from _project(tmp_path / "a user's project")


@pytest.fixture
def other_project(tmp_path):
    yield from _project(tmp_path / "another")


@pytest.fixture(scope="session")
def data():
    path = os.environ.get("SWEEPLAB_TEST_DATA")
    if not path or not Path(path).is_dir():
        unavailable("SWEEPLAB_TEST_DATA does not name the folder with WikiText-2 and the reference bases")
    return Path(path).resolve()


@contextlib.contextmanager
def started(programs, *options):
    path = os.environ["PATH"] + ":/usr/sbin"
    if missing := [name for name in programs if not shutil.which(name, path=path)]:
        unavailable(f"SLURM is not installed: no {', '.join(missing)}")
    if os.geteuid():
        unavailable("starting a throw-away SLURM needs root")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        script = REPOSITORY / "slurm" / "cluster.sh"
        subprocess.run([script, "start", scratch, *options], check=True, stdout=subprocess.DEVNULL)
        try:
            yield Path(scratch)
        finally:
            subprocess.run([script, "stop", scratch], check=True)


DAEMONS = ("slurmctld", "slurmd", "sbatch", "munged")


@pytest.fixture(scope="session")
def cluster():
    with started(DAEMONS) as scratch:
        yield scratch


@pytest.fixture
def slurm(cluster, monkeypatch):
    """Points SLURM's commands at the throw-away cluster, and leaves its queue empty."""
    monkeypatch.setenv("SLURM_CONF", str(cluster / "slurm.conf"))
    yield cluster
    subprocess.run(["scancel", "--user=root"], check=True)
    eventually(lambda: not squeue())


@pytest.fixture
def strict_slurm(monkeypatch):
    """A cluster of this test's own, with accounting, enforced limits and warnings of preemption."""
    with started((*DAEMONS, "slurmdbd", "mariadbd"), "--strict") as scratch:
        monkeypatch.setenv("SLURM_CONF", str(scratch / "slurm.conf"))
        yield scratch


@pytest.fixture
def namespace():
    if os.geteuid() or not shutil.which("ip"):
        unavailable("Ray is tested in a network namespace, which needs root and iproute2")
    with entered():
        yield


@pytest.fixture
def sealed(namespace):
    yield
    assert attempts_to_leave() == 0


@pytest.fixture
def sealed_slurm(namespace, monkeypatch):
    with started(DAEMONS) as scratch:
        monkeypatch.setenv("SLURM_CONF", str(scratch / "slurm.conf"))
        yield scratch
