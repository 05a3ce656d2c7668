"""SLURM's command-line tools. submitit's own view of a job's state needs accounting, and can be stale."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from sweeplab.cluster.backend import NoAnswer

TIMEOUT_SECONDS = 60
_TIMED_OUT = 124  # The exit status of timeout(1).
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
    reason: str


class Limits(NamedTuple):
    array: int = 1000  # Tasks in one array.
    minutes: int | None = None
    megabytes: int | None = None  # On the largest node.
    nodes: int = 0
    gpus: tuple[str, ...] = ()


def prefix(flags: Iterable[str] = ()) -> list[str]:
    """What goes before a SLURM command: a time limit, and the removal of some of our variables.

    They are those that would filter its answer, override these flags, or describe a job that we are in.
    """
    overriding = {
        variable
        for flag in (*flags, *_ALWAYS_OURS)
        for variable in ("SBATCH_" + flag.upper().replace("-", "_"), *_OVERRIDES.get(flag, ()))
    }
    prefixes = ("SQUEUE_", "SCANCEL_", "SINFO_", "SUBMITIT_")
    of_job = ("SLURM_", "SLURMD_", "SRUN_", "CUDA_VISIBLE_DEVICES") if "SLURM_JOB_ID" in os.environ else ()
    unwanted = (name for name in os.environ if name in overriding or name.startswith(prefixes + of_job))
    unset = [f"--unset={name}" for name in unwanted if not name.startswith("SLURM_CONF")]
    return ["timeout", "--foreground", str(TIMEOUT_SECONDS), "env", *unset]


def run(*command: str, flags: Iterable[str] = ()) -> str:
    if not shutil.which(command[0]):
        raise NoAnswer(f"SLURM's {command[0]} is not on this machine's PATH")
    done = subprocess.run([*prefix(flags), *command], capture_output=True, text=True)
    if done.returncode == _TIMED_OUT:
        raise NoAnswer(f"{command[0]} did not answer within {TIMEOUT_SECONDS} s")
    if done.returncode:
        raise Refused(f"{command[0]} said: {'; '.join(done.stderr.strip().splitlines())}")
    return done.stdout


def installed() -> bool:
    return bool(shutil.which("sbatch") and shutil.which("srun"))


def live_jobs(names: Iterable[str]) -> list[QueuedJob]:
    """Every job and array task with one of these names that has not ended, in one query."""
    query = ["--noheader", "--all", "--array", "--states=all", "--format=%F|%K|%T|%j|%r", f"--name={','.join(names)}"]
    rows = (line.split("|", 4) for line in run("squeue", *query).splitlines())
    return [
        QueuedJob(job, int(task) if task.isdecimal() else 0, state in ("RUNNING", "COMPLETING"), name, reason)
        for job, task, state, name, reason in rows
        if state not in _ENDED
    ]


def configuration() -> dict[str, str]:
    lines = (line.partition("=") for line in run("scontrol", "show", "config").splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def _minutes(limit: str) -> int | None:
    """Of [days-][hours:]minutes:seconds."""
    if not limit[0].isdecimal():
        return None
    days, _, clock = limit.rpartition("-")
    hours, minutes, _ = ["0", *clock.split(":")][-3:]
    return 1440 * int(days or 0) + 60 * int(hours) + int(minutes)


def limits(partition: str | None) -> Limits:
    """Of a partition, of a list of them, or of the default one."""
    settings, groups = configuration(), []
    tasks = re.findall(r"max_array_tasks=(\d+)", settings.get("SchedulerParameters", ""))
    for line in run("sinfo", "--noheader", "--all", "--exact", "--format=%P %l %m %D %G").splitlines():
        name, *group = line.split(maxsplit=4)
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            groups.append(group)
    return Limits(
        array=max(1, min(map(int, [settings["MaxArraySize"], *tasks]))),
        minutes=min(filter(None, (_minutes(group[0]) for group in groups)), default=None),
        megabytes=max((int(group[1].rstrip("+")) for group in groups), default=None),
        nodes=sum(int(group[2]) for group in groups),
        gpus=tuple(sorted({group[3] for group in groups if "gpu" in group[3]})),
    )


def show(kind: str, name: str, field: str) -> str:
    """One field of a node or a job."""
    found = re.search(rf"\s{field}=(\S*)", run("scontrol", "show", kind, name))
    return found[1] if found else "None"
