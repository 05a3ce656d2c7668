"""SLURM's command-line tools. submitit's own view of a job's state needs accounting, and can be stale."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from sweeplab.cluster.backend import NoAnswer

TIMEOUT_SECONDS = 60
# Any other state counts as live, including ones that SLURM may add.
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# Variables that would override a flag of the script, where they are not named after it.
_OVERRIDES = {
    "array": ["SBATCH_ARRAY_INX"],
    "mem": ["SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"],
    "mem-per-cpu": ["SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_GPU"],
    "time": ["SBATCH_TIMELIMIT"],
    "requeue": ["SBATCH_NO_REQUEUE"],
}
_ALWAYS_OURS = ("job-name", "array", "output", "error", "open-mode", "signal", "wait")


class Refused(NoAnswer):
    """A SLURM command ran, and failed."""


class QueuedJob(NamedTuple):
    id: str  # Of the whole array.
    task: int
    running: bool
    name: str


def environment(flags: Iterable[str] = ()) -> dict[str, str]:
    """Ours, without what would filter SLURM's answers, override these flags, or describe a job that we are in."""
    overriding = {
        variable
        for flag in (*flags, *_ALWAYS_OURS)
        for variable in ("SBATCH_" + flag.upper().replace("-", "_"), *_OVERRIDES.get(flag, ()))
    }
    prefixes = ("SQUEUE_", "SCANCEL_", "SINFO_", "SUBMITIT_")
    of_job = ("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SLURM_CONF") or not (name in overriding or name.startswith(prefixes + of_job))
    }


def run(*command: str, flags: Iterable[str] = ()) -> str:
    if not shutil.which(command[0]):
        raise NoAnswer(f"SLURM's {command[0]} is not on this machine's PATH")
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=environment(flags))
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} did not answer within {TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise Refused(f"{command[0]} said: {'; '.join(done.stderr.strip().splitlines())}")
    return done.stdout


def live_jobs(names: Iterable[str]) -> list[QueuedJob]:
    """Every job and array task with one of these names that has not ended, in one query."""
    query = ["--noheader", "--all", "--array", "--states=all", "--format=%F|%K|%T|%j", f"--name={','.join(names)}"]
    rows = (line.split("|") for line in run("squeue", *query).splitlines())
    return [
        QueuedJob(job, int(task) if task.isdecimal() else 0, state in ("RUNNING", "COMPLETING"), name)
        for job, task, state, name in rows
        if state not in _ENDED
    ]


def partition_minutes(partition: str | None) -> int | None:
    """The time limit of a partition, or of the default one. For a list of partitions, the shortest."""
    limits = []
    for name, limit in (line.split() for line in run("sinfo", "--noheader", "--all", "--format=%P %l").splitlines()):
        chosen = name.rstrip("*") in partition.split(",") if partition else name.endswith("*")
        if chosen and limit[0].isdecimal():  # As [days-][hours:]minutes:seconds.
            days, _, clock = limit.rpartition("-")
            hours, minutes, _ = ["0", *clock.split(":")][-3:]
            limits.append(1440 * int(days or 0) + 60 * int(hours) + int(minutes))
    return min(limits, default=None)


def node_address(node: str) -> str:
    """Where a node is reached. Its name need not resolve."""
    fields = run("scontrol", "show", "node", node).split()
    return next(field.removeprefix("NodeAddr=") for field in fields if field.startswith("NodeAddr="))
