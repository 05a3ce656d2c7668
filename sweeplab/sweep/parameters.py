"""A job's parameters, as its signature describes them: their names, types and defaults."""

import dataclasses
import enum
import inspect
import json
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python
from typing_extensions import TypedDict

from sweeplab.sweep.errors import BadInput, first_problem, suggestion

Key: TypeAlias = tuple[str, ...]  # "model.width" is ("model", "width").
_SCALARS = {int, float, str, bool, type(None)}


def leaves(table: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value of a nested table that is not itself a table, with its key."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def plain(value: Any, path_as: Callable[[Path], Any] = str) -> Any:
    """A value as JSON data, the same in every process."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {str(to_jsonable_python(key)): plain(item, path_as) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, path_as) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(item, path_as) for item in value), key=repr)
    return path_as(value) if isinstance(value, Path) else to_jsonable_python(value, by_alias=True)


def _alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation allows, apart from None."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [kind for argument in arguments for kind in _alternatives(argument)]
    return [] if annotation is type(None) else [origin or annotation]


def _shape(annotation: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """For a pydantic model or a dataclass, a dict of the shapes of its fields; else the allowed types."""
    kinds = _alternatives(annotation)
    if len(kinds) != 1 or not isinstance(kind := kinds[0], type) or kind in enclosing:
        return kinds
    if issubclass(kind, BaseModel):
        fields = {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    elif dataclasses.is_dataclass(kind):
        fields = typing.get_type_hints(kind)
    else:
        return kinds
    return {name: _shape(field, (*enclosing, kind)) for name, field in fields.items()}


def _merged(defaults: Any, given: Any, shape: Any) -> Any:
    """Given values over defaults. A group of parameters is merged, while a plain dict is replaced."""
    if not (isinstance(shape, dict) and isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {key: _merged(defaults.get(key), value, shape.get(key)) for key, value in given.items()}


def _annotation(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    if parameter.annotation is parameter.empty:
        # Such a default would otherwise reach the function as the string or list that stores it.
        default = parameter.default
        kept = isinstance(default, tuple | enum.Enum | BaseModel) or dataclasses.is_dataclass(default)
        return Path if isinstance(default, Path) else type(default) if kept else Any
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    hint = typing.get_type_hints(holder, namespace, include_extras=True)["hint"]
    return hint | None if parameter.default is None else hint


class Parameters:
    """Checks points of a grid against a function's annotations, and makes its arguments from them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        signature = dict(inspect.signature(function).parameters)
        self.takes_context = signature.pop("context", None) is not None
        self._open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values())
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        annotations, self.defaults = {}, {}
        for name, parameter in signature.items():
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY or name.startswith("trial_"):
                raise BadInput(f"parameter {name!r} is positional-only or starts with 'trial_'. Change it.")
            annotations[name] = _annotation(parameter, namespace)
            try:
                if parameter.default is not parameter.empty:
                    self.defaults[name] = plain(parameter.default)
            except PydanticSerializationError:
                problem = f"the default of {name!r} is not plain data, so it cannot be part of a trial's id"
                raise BadInput(f"{problem}. Take a string, and look the object up inside.") from None
        self._shape = {name: _shape(annotation) for name, annotation in annotations.items()}
        arguments = typing.cast(Any, TypedDict)("Arguments", annotations)
        arguments.__pydantic_config__ = ConfigDict(extra="allow" if self._open else "forbid")
        try:
            self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(arguments)
        except PydanticUserError as error:
            problem = f"a parameter has a type that a sweep file cannot give ({error.message.split('. ')[0]})"
            raise BadInput(f"{problem}. Use numbers, strings, paths, lists and dataclasses.") from None

    def kinds(self, key: Key) -> list[Any]:
        """The types that this parameter may have. Raises BadInput if the job has no such parameter."""
        shape: Any = self._shape
        for depth, name in enumerate(key):
            if isinstance(shape, list) and set(shape) <= {int, float, str, bool, Path, list, tuple}:
                remedy = "An axis is a list, { range = [start, stop] } or { geomspace = [first, last, count] }."
                raise BadInput(f"{'.'.join(key[:depth])} takes a value, and has no key {name!r}. {remedy}")
            if isinstance(shape, list) or (self._open and key[0] not in self._shape):
                return [Any]
            if name not in shape:
                known = (".".join(known) for known, _ in leaves(self._shape))
                raise BadInput(f"the job has no such parameter. {suggestion('.'.join(key), known)}")
            shape = shape[name]
        return shape if isinstance(shape, list) else [dict]

    def resolve(self, given: Mapping[Key, Any]) -> dict[str, Any]:
        """The function's typed arguments for one point, with every default filled in."""
        nested: dict[str, Any] = {}
        for key, value in given.items():
            table = nested
            for name in key[:-1]:
                if not isinstance(table := table.setdefault(name, {}), dict):
                    raise BadInput(f"{name}: is set both to a value and to a table. Keep one.")
            table[key[-1]] = value
        return self.arguments(json.dumps(_merged(self.defaults, nested, self._shape), default=str))

    def arguments(self, stored: str) -> dict[str, Any]:
        """The function's typed arguments, from their JSON form."""
        try:
            # Strict, so that "3" is no integer. As JSON, so that a string is a path and a list a tuple.
            return self._adapter.validate_json(stored, strict=True)
        except ValidationError as error:
            location, problem = first_problem(error)
            if isinstance(error.errors()[0]["input"], list) and error.errors()[0]["type"].endswith("_type"):
                problem += " To try each value, put a list under `grid`."
            raise BadInput(f"{'.'.join(map(str, location))}: {problem}") from None

    def stored(self, arguments: dict[str, Any], path_as: Callable[[Path], Any] = str) -> dict[str, Any]:
        """The JSON form of typed arguments."""
        dumped = self._adapter.dump_python(arguments, by_alias=True, round_trip=True, warnings=False)
        table: dict[str, Any] = plain(dumped, path_as)
        return table
