"""The points of a stage: its params, crossed with its grids and arms, less what is excluded."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from sweeplab.sweep.draws import DISTRIBUTIONS, distribution, fraction
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.parameters import Key, Parameters, leaves
from sweeplab.sweep.sweep_file import StageFile

MAX_TRIALS = 2_000_000

Point: TypeAlias = dict[Key, Any]


def _is_generator(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and value.keys() <= {"range", "geomspace", *DISTRIBUTIONS}


def _entries(table: dict[str, Any], prefix: Key = (), *, axes: bool = False) -> Iterator[tuple[Key, Any]]:
    """The settings of a TOML table, in which `model.width` and `"model.width"` are the same key."""
    for name, value in table.items():
        key = (*prefix, name) if prefix else tuple(name.split("."))
        if isinstance(value, dict) and value and not (axes and _is_generator(value)):
            yield from _entries(value, key, axes=axes)
        else:
            yield key, value


def _range(bounds: Any) -> range:
    if not isinstance(bounds, list) or [type(bound) for bound in bounds] not in ([int] * 2, [int] * 3):
        raise BadInput("a range takes integers: write { range = [start, stop] } or [start, stop, step].")
    if bounds[2:] == [0]:
        raise BadInput("the step of a range cannot be 0. Correct it.")
    return range(*bounds)


def _geomspace(bounds: Any, integers: bool) -> list[float] | list[int]:
    valid = isinstance(bounds, list) and len(bounds) == 3 and type(bounds[2]) is int
    if not valid or not all(type(bound) in (int, float) and 0 < bound < math.inf for bound in bounds):
        raise BadInput("write { geomspace = [first, last, count] }, with positive numbers.")
    first, last, count = bounds
    if count > MAX_TRIALS:
        raise BadInput(f"a sweep can have at most {MAX_TRIALS:,} trials. Lower the count.")
    values = [first * (last / first) ** (index / max(count - 1, 1)) for index in range(count)]
    # Rounded, because the last bits of a power differ between machines, and ids must not.
    return list(dict.fromkeys(map(round, values))) if integers else [float(f"{v:.12g}") for v in values]


class _Axes(NamedTuple):
    listed: dict[Key, Sequence[Any]]
    sampled: dict[Key, Callable[[float], Any]]  # Drawn together, so that they count as one axis.


class Grid:
    """Raises BadInput, naming a key within the stage's table, for a grid that makes no sense."""

    def __init__(self, stage: StageFile, parameters: Parameters) -> None:
        self._parameters, self._samples, self._seed = parameters, stage.samples or 1, stage.sample_seed
        self._base = self._point(stage.params, "params")
        self._arms: dict[str | None, Point] = {
            name: self._point(arm, f"arms.{name}") for name, arm in stage.arms.items()
        } or {None: {}}
        self._grids = [self._axes(grid) for grid in stage.grid]
        self._rules = [self._rule(rule) for rule in stage.exclude]
        self._defaults = dict(leaves(parameters.defaults))

        sampled = [key for grid in self._grids for key in grid.sampled]
        if sampled and not stage.samples:
            raise BadInput(f"grid.{'.'.join(sampled[0])}: say how many to draw, by adding samples = 20 to the stage.")
        if stage.samples and not sampled:
            raise BadInput("samples: nothing is drawn. Remove it, or add an axis such as { uniform = [0, 1] }.")
        axes = sampled + [key for grid in self._grids for key in grid.listed]
        set_by_arms = [key for arm in self._arms.values() for key in arm]
        if clash := next((key for key in set_by_arms if key in axes), None):
            raise BadInput(f"grid.{'.'.join(clash)}: an arm sets this too. Remove it from one of the two.")
        if stage.arms and ("arm",) in {*self._base, *axes, *set_by_arms, *self._defaults}:
            raise BadInput("arms: the job has a parameter named 'arm', like this column. Rename the parameter.")
        self.varied = list(dict.fromkeys(".".join(key) for key in set_by_arms + axes))

    def _kinds(self, key: Key, where: str) -> list[Any]:
        try:
            return self._parameters.kinds(key)
        except BadInput as error:
            raise BadInput(f"{where}.{'.'.join(key)}: {error}") from None

    def _point(self, table: dict[str, Any], where: str) -> Point:
        point = dict(_entries(table))
        for key in point:
            self._kinds(key, where)
        return point

    def _rule(self, table: dict[str, Any]) -> tuple[Any, Point]:
        """An exclusion, as the arm that it is limited to, if any, and the values that it matches."""
        if not table:
            raise BadInput("exclude: an empty table would exclude everything. Remove it.")
        arm = table.get("arm") if None not in self._arms else None
        if arm is not None and arm not in list(self._arms):
            raise BadInput(f"exclude.arm: there is no arm {arm!r}. Use one of {list(self._arms)}.")
        return arm, self._point({k: v for k, v in table.items() if k != "arm" or arm is None}, "exclude")

    def _axes(self, grid: dict[str, Any]) -> _Axes:
        axes, sampled = _Axes({}, {})
        for key, value in _entries(grid, axes=True):
            kinds = self._kinds(key, "grid")
            try:
                if not _is_generator(value):
                    axes[key] = value if isinstance(value, list) else [value]
                elif "range" in value:
                    axes[key] = _range(value["range"])
                elif "geomspace" in value:
                    axes[key] = _geomspace(value["geomspace"], integers=kinds == [int])
                else:
                    ((kind, bounds),) = value.items()
                    sampled[key], value = distribution(kind, bounds, integers=kinds == [int]), bounds
                if value == {} or not (key in sampled or axes[key]):
                    raise BadInput("this axis is empty, so the stage has no trials. Give it a value.")
                for item in value if isinstance(value, list) else ():
                    for inner, _ in leaves(item, key) if isinstance(item, dict) else ():
                        self._parameters.kinds(inner)
            except BadInput as error:
                raise BadInput(f"grid.{'.'.join(key)}: {error}") from None
        return _Axes(axes, sampled)

    def size(self) -> int:
        """The number of points before exclusions, without listing them."""
        longest = MAX_TRIALS + 1  # The length of a range can be too large for len().
        return len(self._arms) * sum(
            math.prod(len(axis[:longest]) for axis in listed.values()) * (self._samples if sampled else 1)
            for listed, sampled in self._grids
        )

    def _values(self, axes: _Axes) -> Iterator[Point]:
        for index in range(self._samples if axes.sampled else 1):
            drawn = [[draw(fraction(self._seed, ".".join(key), index))] for key, draw in axes.sampled.items()]
            for values in itertools.product(*drawn, *axes.listed.values()):
                point: Point = {}
                for key, value in zip([*axes.sampled, *axes.listed], values, strict=True):
                    point.update(leaves(value, key) if isinstance(value, dict) else [(key, value)])
                yield point

    def __iter__(self) -> Iterator[tuple[str | None, Point]]:
        """Each point with its arm. Arms vary fastest, so that a half-done sweep holds whole comparisons."""
        for grid in self._grids:
            for on_axes in self._values(grid):
                for arm, bundle in self._arms.items():
                    point = self._base | on_axes | bundle
                    if not any(self._matches(rule, arm, point) for rule in self._rules):
                        yield arm, point

    def _matches(self, rule: tuple[Any, Point], arm: str | None, point: Point) -> bool:
        only_arm, values = rule
        return only_arm in (None, arm) and all(
            point.get(key, self._defaults.get(key)) == value for key, value in values.items()
        )
