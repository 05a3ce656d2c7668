"""Reading the TOML files that users write, and the value types that sweep and site files share."""

import math
import re
import tomllib
import typing
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from sweeplab.sweep.errors import BadInput, first_problem, suggestion


class Settings(BaseModel):
    """A table of a user's file, in which a misspelt key or a wrong type is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


SettingsT = TypeVar("SettingsT", bound=Settings)


def seconds(duration: str) -> float:
    """The length of a duration such as "90s", "4h" or "1d12h"."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    part = r"(\d+(?:\.\d+)?) ?([smhd]) ?"
    total = sum(float(count) * units[unit] for count, unit in re.findall(part, duration))
    if not total or not re.fullmatch(f"(?:{part})+", duration):
        raise ValueError(f'{duration!r} is not a duration. Write it as "90s", "30m", "4h" or "1d12h"')
    return total


def megabytes(size: str) -> int:
    """An amount of memory such as "500M" or "64G", in the binary megabytes that SLURM counts."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(?:I?B)?", size.upper())
    if not match or not float(match[1]):
        raise ValueError(f'{size!r} is not an amount of memory. Write it as "500M" or "64G"')
    return math.ceil(float(match[1]) * {"M": 1, "G": 2**10, "T": 2**20}[match[2]])


def as_duration(length: float) -> str:
    """So many seconds, rounded up, as a sweep file would give them."""
    whole = math.ceil(length)
    unit, size = next((u, s) for u, s in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)) if whole % s == 0)
    return f"{whole // size}{unit}"


def as_memory(size: float) -> str:
    """So many megabytes, rounded up, as a sweep file would give them."""
    whole = math.ceil(size)
    return f"{whole}M" if whole % 1024 else f"{whole // 1024}G"


Duration = Annotated[str, AfterValidator(lambda text: seconds(text) and text)]
Memory = Annotated[str, AfterValidator(lambda text: megabytes(text) and text)]


def _keys_at(annotation: Any, location: tuple[Any, ...]) -> list[str]:
    """The keys that the table at `location` may have."""
    for key in location:
        is_table = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        annotation = annotation.model_fields[key].annotation if is_table else typing.get_args(annotation)[-1]
        if type(None) in typing.get_args(annotation):
            annotation = typing.get_args(annotation)[0]
    return list(annotation.model_fields)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path}: this is not UTF-8 text. Save it again as UTF-8.") from None


def read_settings(path: Path, model: type[SettingsT]) -> SettingsT:
    try:
        return model.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path}: this is not valid TOML: {error}. Correct that line.") from None
    except ValidationError as error:
        location, problem = first_problem(error)
        if problem == "unknown key.":
            problem += " " + suggestion(location[-1], _keys_at(model, location[:-1]))
        key = ".".join(str(part) for part in location if part != "[key]")
        raise BadInput(f"{path}: {key}: {problem}" if key else f"{path}: {problem}") from None
