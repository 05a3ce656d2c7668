"""The built wheel, in an environment of its own outside the checkout, beside a user's `core.py` and `jobs/`."""

import re
import subprocess
import sys
import sysconfig
import venv

import polars as pl
import pytest
from harness import ON_SLURM, REPOSITORY

pytestmark = pytest.mark.xdist_group("wheel")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It borrows the dependencies of this one, but not its link to the checkout."""
    root = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root], cwd=REPOSITORY, check=True)
    venv.create(root)
    pip = [sys.executable, "-m", "pip", "--python", root / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", *root.glob("*.whl")], check=True)
    (next(root.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return root


@pytest.fixture
def installed(project, environment):
    project.command = environment / "bin/sweeplab"
    project.write("core.py", "ANSWER = 42")
    project.write("jobs/__init__.py", "")
    project.write("jobs/mine.py", "import core, sys\ndef f(): return {'answer': core.ANSWER, 'prefix': sys.prefix}")
    return project


def test_it_ships_types_a_licence_and_completion(installed, environment):
    assert {"py.typed", "LICENSE"} <= {path.name for path in environment.glob("lib/*/site-packages/sweeplab*/**/*")}
    typed = {"_SWEEPLAB_COMPLETE": "complete_bash", "COMP_WORDS": "sweeplab res", "COMP_CWORD": "1"}
    assert installed.run(env=typed).split() == ["resume", "results"]


def test_init_and_a_slurm_submission(installed, environment, slurm):
    installed.run("init", "custom", "--out", "study.toml")
    installed.write("study.toml", installed.file.read_text() + '[stages.mine]\njob = "jobs.mine:f"')
    installed.submit(*ON_SLURM, "--wait")
    assert installed.results("mine")["answer", "prefix"].rows() == [(42, str(environment))]


def test_the_demo(installed, environment):
    output = installed.run("demo")
    assert output.startswith(f"Running {environment}")
    assert re.search(r"about \d+:\d\d:\d\d left", output)
    assert "arm=tail" in output and output.endswith("Report: sweeps/demo/analysis/report.html\n")
    fits = pl.read_parquet(installed.root / "sweeps/demo/analysis/exponents.parquet")
    greedy, sampled = (fits.filter(pl.col("p") != 2, method=method) for method in ("greedy", "leverage"))
    assert not fits["widened"].any()
    assert (greedy["slope_high"] < -0.5).all() and greedy["slope"].mean() < sampled["slope"].mean()
