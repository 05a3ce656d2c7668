"""What a stage's unfinished trials ask of a backend, and what it answers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from sweeplab.sweep.settings import as_duration, as_memory, megabytes, seconds
from sweeplab.sweep.submission import Stage, Work
from sweeplab.sweep.sweep_file import Resources

Say: TypeAlias = Callable[[str], object]

GROWTH = 2
_UNITS: dict[str, tuple[Callable[[str], float], Callable[[float], str]]] = {
    "memory": (megabytes, as_memory),
    "time": (seconds, as_duration),
}


class Layout(NamedTuple):
    """As in a submission."""

    work: dict[str, Work]
    allocation: Work | None = None


@dataclass(frozen=True)
class Demand:
    name: str
    stage: Stage
    count: int
    measured_seconds: float | None  # The mean of the stage's finished trials.
    exhausted: list[dict[str, str]]  # For each trial that has run into limits, those limits.

    def resources(self, say: Say, **caps: float | None) -> Resources:
        """The stage's, with more of what trials ran out of. Caps: `memory` in megabytes, `time` in seconds."""
        raised = {}
        for resource, (amount, written) in _UNITS.items():
            if not (limits := [amount(limits[resource]) for limits in self.exhausted if resource in limits]):
                continue
            limit, asked = max(limits), getattr(self.stage.resources, resource)
            if amount(asked) > limit if asked else resource == "time":  # The sweep file has since allowed more.
                continue
            what = f"{self.name}: {len(limits):,} of its trials ran out of {resource} at {written(limit)}"
            if (more := min(GROWTH * limit, caps.get(resource) or math.inf)) > limit:
                say(f"{what}, so resources.{resource} is raised to {written(more)}.")
            else:
                say(f"{what}, and no more than {written(more)} is to be had here.")
            raised[resource] = written(more)
        return self.stage.resources.model_copy(update=raised)
