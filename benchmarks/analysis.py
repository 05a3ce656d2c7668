"""The spike detectors beside pandas, and the whole `analyze` command on a large table."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from timing import medians, report, scratch

from sweeplab.analysis.spikes import spike_rates


def steps_of(trials, length):
    random, size = np.random.default_rng(trials[0]), len(trials) * length
    names = pl.Series([f"trial-{trial:05d}" for trial in trials]).gather(np.arange(size) // length)
    signals = {name: random.lognormal(0, 0.3, size) for name in ("loss", "grad_norm")}
    return pl.DataFrame({"trial_id": names, "step": np.tile(np.arange(length), len(trials)), **signals})


def detectors(trials, length, window):
    steps = steps_of(range(trials), length)
    frame = steps.to_pandas()

    def by_pandas():
        rolling = frame.groupby("trial_id")[["loss", "grad_norm"]].rolling(window)
        return rolling.mean(), rolling.std(), rolling.median()

    ours, theirs = medians(partial(spike_rates, steps, window), by_pandas, repeats=3)
    report(f"spike rates, {steps.height:,} rows", ours, "pandas' rolling mean, SD and median", theirs)


def whole_command(trials, length):
    with pq.ParquetWriter("steps.parquet", steps_of([0], 1).to_arrow().schema, compression="none") as writer:
        for first in range(0, trials, 50):
            writer.write_table(steps_of(range(first, first + 50), length).to_arrow())
    started = time.perf_counter()
    command = subprocess.Popen(
        [sys.executable, "-m", "sweeplab", "analyze", "steps.parquet"], stdout=subprocess.DEVNULL
    )
    _, failed, usage = os.wait4(command.pid, 0)
    assert not failed
    page = Path("steps-analysis/report.html").stat().st_size / 1e6
    what = f"analyze, {trials * length:,} rows (peak {usage.ru_maxrss / 2**20:.2f} GB, report {page:.1f} MB)"
    report(what, time.perf_counter() - started)


if __name__ == "__main__":
    with scratch():  # First, since a child's peak memory starts at its parent's.
        whole_command(50, 600)
        whole_command(10_000, 10_000)
    detectors(60, 600, 50)
    detectors(1000, 10_000, 833)
