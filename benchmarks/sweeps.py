"""Whole commands, start-up included, beside other ways to run the same trials.

The SLURM rows need a cluster: see slurm/cluster.sh.
"""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import polars as pl
import psutil
from timing import command, medians, python, report, scratch

import sweeplab

JOBS = """
import time

def empty(x: int):
    return {"y": x}

def uneven(x: int, long_ones: list[int]):
    started = time.time()
    time.sleep(2 if x in long_ones else 0.02)
    return {"started": started, "ended": time.time()}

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


def submission(name, job, axis, values, *options):
    Path(f"{name}.toml").write_text(f'[stages.a]\njob = "{job}"\ngrid.{axis} = {{ range = {values} }}')
    return command("submit", f"{name}.toml", "--dir", name, "--workers", 2, *options)


def with_peak_memory(call):
    """Its seconds, and the most gigabytes that its processes held together."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(*call.args, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
    assert process.returncode == 0
    return time.perf_counter() - started, peak / 2**30


def empty_trials(count):
    name = f"empty-{count}"
    ours, peak = with_peak_memory(submission(name, "jobs:empty", "x", [0, count]))
    peer = ("a bare process pool", *medians(python("-c", POOL, count))) if count <= 100_000 else ()
    files = sum(path.is_file() for path in Path(name).rglob("*"))
    report(f"submit, {count:,} empty trials ({count / ours:,.0f}/s, {files} files, {peak:.2f} GB)", ours, *peer)
    for words in (["status"], ["resume"], ["results", "--out", "table.parquet"]):
        report(f"  {words[0]}", *medians(command(*words, name), repeats=3 if peer else 1))


def uneven_costs(where, *options):
    """Ten of 400 trials take 100 times as long. Time counts from the first start to the last end."""
    shares = []
    for order, long_ones in {
        "spread": range(7, 400, 40),
        "first": range(10),
        "mid": range(200, 210),
        "last": range(390, 400),
    }.items():
        name = f"uneven-{where}-{order}"
        call = submission(name, "jobs:uneven", "x", [0, 400], *options)
        with Path(f"{name}.toml").open("a") as file:
            print(f"\nparams.long_ones = {list(long_ones)}", file=file)
        call()
        started, ended = pl.col("started"), pl.col("ended")
        busy = (
            sweeplab.load(name).results().select((ended - started).sum() / (2 * (ended.max() - started.min()))).item()
        )
        shares.append(f"{order} {busy:.0%}")
    print(f"slots kept busy, {where}, by where the long trials lie: {', '.join(shares)}", flush=True)


def on_slurm(count):
    ours = submission("slurm", "jobs:with_torch", "x", [0, count], "--on", "slurm", "--wait")
    ours, theirs = medians(ours, python("-c", SUBMITIT, count))
    report(f"SLURM, {count} trials that import torch and work 0.2 s", ours, "a submitit task each", theirs)
    report("  submit, until it returns", *medians(submission("quick", "jobs:empty", "x", [0, count], "--on", "slurm")))
    command("cancel", "quick")()
    uneven_costs("SLURM", "--on", "slurm", "--wait")


if __name__ == "__main__":
    with scratch():
        Path("jobs.py").write_text(JOBS)
        report("--help", *medians(command("--help"), repeats=5))
        for count in (10, 20_000, 100_000, 1_000_000):
            empty_trials(count)
        uneven_costs("local")
        if "SLURM_CONF" in os.environ and shutil.which("sbatch"):
            on_slurm(60)
