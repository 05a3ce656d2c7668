"""Whole commands, start-up included, beside other ways to run the same trials.

The SLURM rows need a cluster: see slurm/cluster.sh.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import medians, report

JOBS = """
import time

def empty(x: int):
    return {"y": x}

def with_torch(x: int):
    import torch
    end = time.process_time() + 0.2
    while time.process_time() < end:
        pass
    return {"y": x}
"""
POOL = """
import sys, jobs
from concurrent.futures import ProcessPoolExecutor
with ProcessPoolExecutor(2) as pool:
    list(pool.map(jobs.empty, range(int(sys.argv[1]))))
"""
SUBMITIT = """
import sys, time, jobs, submitit
executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(array_parallelism=2, wckey=None)
queued = executor.map_array(jobs.with_torch, range(int(sys.argv[1])))
while not all(job.paths.result_pickle.exists() for job in queued):
    time.sleep(0.2)
"""


def python(*arguments):
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


command = partial(python, "-m", "sweeplab")


def submission(name, job, axis, values, *options):
    Path(f"{name}.toml").write_text(f'[stages.a]\njob = "{job}"\ngrid.{axis} = {{ range = {values} }}')
    return command("submit", f"{name}.toml", "--dir", name, "--workers", 2, *options)


def empty_trials(count):
    name = f"empty-{count}"
    ours, theirs = medians(submission(name, "jobs:empty", "x", [0, count]), python("-c", POOL, count))
    files = sum(path.is_file() for path in Path(name).rglob("*"))
    report(
        f"submit, {count:,} empty trials ({count / ours:,.0f}/s, {files} files)", ours, "a bare process pool", theirs
    )
    for words in (["status"], ["resume"], ["results", "--out", "table.parquet"]):
        report(f"  {words[0]}", *medians(command(*words, name), repeats=3))


def trainings(count):
    one_by_one = [submission(f"alone-{seed}", "train", "seed", [seed, seed + 2]) for seed in range(0, count, 2)]
    ours, *theirs = medians(submission("train", "train", "seed", [0, count]), *one_by_one)
    report(f"submit, {count} default trainings", ours, "a new command for each pair", sum(theirs))
    report("  analyze", *medians(command("analyze", "train"), repeats=3))


def on_slurm(count):
    ours = submission("slurm", "jobs:with_torch", "x", [0, count], "--on", "slurm", "--wait")
    ours, theirs = medians(ours, python("-c", SUBMITIT, count))
    report(f"SLURM, {count} trials that import torch and work 0.2 s", ours, "a submitit task each", theirs)
    report("  submit, until it returns", *medians(submission("quick", "jobs:empty", "x", [0, count], "--on", "slurm")))
    command("cancel", "quick")()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch, contextlib.chdir(scratch):
        Path("jobs.py").write_text(JOBS)
        report("--help", *medians(command("--help"), repeats=5))
        for count in (10, 20_000, 100_000):
            empty_trials(count)
        trainings(12)
        if "SLURM_CONF" in os.environ and shutil.which("sbatch"):
            on_slurm(60)
