"""The site file: what belongs to a cluster and not to an experiment."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from sweeplab.sweep.settings import Duration, Memory, Settings

# sweeplab finds, orders and sizes its jobs by these.
_OUR_FLAGS = {
    *("array", "clusters", "cpus-per-task", "dependency", "error", "job-name", "no-requeue", "nodes", "ntasks"),
    *("ntasks-per-node", "open-mode", "output", "requeue", "signal", "test-only", "wait", "wrap"),
}


def _one_line(text: str) -> str:
    if not text.isprintable() or "\\" in text:
        raise ValueError(f"{text!r} cannot go in an #SBATCH line. Remove its line break, tab or backslash")
    return text


def _flag(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z_-]+", name):
        raise ValueError('write a flag by its long name, without the dashes in front: mail-type = "END"')
    if name.replace("_", "-") in _OUR_FLAGS:
        raise ValueError("sweeplab has to control this flag. Remove it")
    return name.replace("_", "-")


Value = Annotated[str, AfterValidator(_one_line)]


def _flag_value(value: object) -> object:
    if not isinstance(value, bool | int | str):
        raise ValueError(f"should be a string, an integer or true, but is {value!r}. Correct the value")
    return _one_line(value) if isinstance(value, str) else value


class Site(Settings):
    partition: Value | None = None
    account: Value | None = None
    qos: Value | None = None
    constraint: Value | None = None
    gpu_type: Value | None = None
    gpu_flag: Literal["gpus-per-node", "gres"] = "gpus-per-node"
    memory_flag: Literal["mem", "mem-per-cpu"] = "mem"
    max_workers: PositiveInt = 32
    max_time: Duration | None = None
    max_memory: Memory | None = None
    max_idle_requeues: NonNegativeInt = 5
    gpus_per_job: PositiveInt | None = None
    cpus_per_job: PositiveInt | None = None
    ray_nodes: PositiveInt | None = None
    setup: list[str] = Field(default_factory=list)
    sbatch: dict[Annotated[str, AfterValidator(_flag)], Annotated[object, AfterValidator(_flag_value)]] = Field(
        default_factory=dict
    )
