"""Timing, and the line that each benchmark prints."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

DATA = Path(os.environ["SWEEPLAB_TEST_DATA"]).resolve() if os.environ.get("SWEEPLAB_TEST_DATA") else None


@contextlib.contextmanager
def scratch():
    """Work in a new folder on this disk, since /tmp may be in memory."""
    with tempfile.TemporaryDirectory(dir=Path.cwd(), prefix=".scratch-") as folder, contextlib.chdir(folder):
        yield


def python(*arguments):
    """A call that runs Python with these arguments."""
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


command = partial(python, "-m", "sweeplab")


def medians(*calls, repeats=1):
    """The median seconds of each call. They take turns, so that a drift in the machine's speed hits all alike."""
    times = [[] for _ in calls]
    for _ in range(repeats):
        for call, own in zip(calls, times, strict=True):
            started = time.perf_counter()
            call()
            own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]


def report(what, ours, peer=None, theirs=None):
    beside = f"  {peer}: {theirs:.3g} s, {theirs / ours:.2f} times as long" if peer else ""
    print(f"{what:<64}{ours:>9.3g} s{beside}", flush=True)
