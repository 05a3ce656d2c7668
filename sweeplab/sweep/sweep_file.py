"""The shape of a sweep file."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from sweeplab.sweep.errors import suggestion
from sweeplab.sweep.settings import Duration, Memory, Settings


def plain_name(name: str) -> str:
    """Check a name that becomes part of paths and of SLURM job names."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise ValueError(f"{name!r} cannot be a name. Use up to 64 letters, digits, '_', '-' and '.'")
    return name


class Resources(Settings):
    """What one trial needs. `gpus`, `cpus`, `memory` and `ranks` are per node. `gpus` may be a share of one."""

    nodes: PositiveInt = 1
    gpus: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    cpus: PositiveInt | None = None
    ranks: PositiveInt | None = None
    memory: Memory | None = None
    time: Duration | None = None

    @model_validator(mode="after")
    def _ranks_share_gpus_evenly(self) -> Self:
        if self.gpus % 1 and (self.gpus > 1 or self.world_size > 1):
            raise ValueError("only a trial of one rank can share a GPU. Give a whole number of gpus, or less than 1")
        if self.ranks and self.whole_gpus % self.ranks:
            raise ValueError(f"{self.ranks} ranks cannot split {self.gpus:g} GPUs. Leave ranks out, or lower it")
        return self

    def resolved(self, distributed: bool) -> Self:
        """With the defaults filled in: a rank for each GPU of a distributed job, and a CPU for each rank."""
        ranks = self.ranks or (max(self.whole_gpus, 1) if distributed else 1)
        return self.model_copy(update={"ranks": ranks, "cpus": self.cpus or ranks})

    @property
    def whole_gpus(self) -> int:
        """The GPUs that a trial sees on each node."""
        return math.ceil(self.gpus)

    @property
    def trials_per_gpu(self) -> int:
        return int(1 / self.gpus + 1e-9) if 0 < self.gpus < 1 else 1

    def gpus_for(self, trials: int) -> int:
        """The GPUs per node that so many trials need at once."""
        return math.ceil(trials / self.trials_per_gpu) * self.whole_gpus

    @property
    def ranks_per_node(self) -> int:
        return self.ranks or 1

    @property
    def cpus_per_node(self) -> int:
        return self.cpus or 1

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node


class Asha(Settings):
    """Trials are compared at the steps grace, grace × reduction, and so on, while those are below `max_step`."""

    metric: str
    mode: Literal["min", "max"]
    grace: PositiveInt
    max_step: PositiveInt
    reduction: Annotated[int, Field(ge=2)] = 3

    @model_validator(mode="after")
    def _has_a_rung(self) -> Self:
        if self.grace >= self.max_step:
            raise ValueError("no trial would ever be compared. Make grace smaller than max_step")
        return self

    def rung(self, step: float) -> int:
        """The last of those steps that a trial has reached. 0 before the first, and once it is at its end."""
        reached, following = 0, self.grace
        while following <= step < self.max_step:
            reached, following = following, following * self.reduction
        return reached


class StageFile(Settings):
    job: str
    version: int | str | None = None
    after: str | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    grid: list[dict[str, Any]] = Field(default_factory=lambda: [dict[str, Any]()], min_length=1)
    arms: dict[str, dict[str, Any]] = Field(default_factory=dict)
    exclude: list[dict[str, Any]] = Field(default_factory=list)
    resources: Resources = Field(default_factory=Resources)
    keep_going: bool = False
    samples: PositiveInt | None = None
    sample_seed: int = 0
    asha: Asha | None = None

    @field_validator("grid", mode="before")
    @classmethod
    def _one_grid_or_several(cls, grid: Any) -> Any:
        return [grid] if isinstance(grid, dict) else grid


class SweepFile(Settings):
    name: str | None = None
    stages: dict[Annotated[str, AfterValidator(plain_name)], StageFile] = Field(min_length=1)

    def in_order(self) -> list[str]:
        """The names of the stages, each after its parent."""
        return sorted(self.stages, key=lambda name: len(self._ancestors(name)))

    def _ancestors(self, name: str) -> list[str]:
        line = [name]
        while (parent := self.stages[line[-1]].after) is not None:
            key = f"stages.{line[-1]}.after"
            if parent not in self.stages:
                others = [other for other in self.stages if other != line[-1]]
                raise ValueError(f"{key}: there is no stage {parent!r}. {suggestion(parent, others)}")
            if self.stages[parent].asha:
                problem = f"{parent!r} uses asha, and a trial that is stopped early leaves nothing to build on"
                raise ValueError(f"{key}: {problem}. Put its best settings in a stage without asha, and follow that")
            if parent in line:
                raise ValueError(f"{key}: stage {parent!r} would wait for itself. Remove one `after`")
            line.append(parent)
        return line[1:]

    @model_validator(mode="after")
    def _parents_exist(self) -> Self:
        self.in_order()
        return self
