"""The job contract: how a function is found by name, and what it may declare about itself."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from sweeplab.sweep.errors import BadInput, suggestion
from sweeplab.sweep.parameters import Parameters

BUILT_IN = {name: f"sweeplab.jobs.{name}:{name}" for name in ("train", "sketch", "compress")}

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
FoundT = TypeVar("FoundT")


@dataclass(frozen=True)
class Setting:
    """What a job's `check` knows of a trial, besides its parameters."""

    world_size: int
    directory: Path  # Of the sweep file, to which paths are relative.
    parent_job: str | None
    parent_params: dict[str, Any]


@dataclass(frozen=True)
class Traits:
    version: int = 0
    distributed: bool = False
    elastic: bool = False
    imports: tuple[str, ...] = ()
    seconds: float | None = None
    preload: str | None = None
    check: Callable[[dict[str, Any], Setting], None] | None = None
    fetch: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)


def job(
    *,
    version: int = 0,
    distributed: bool = False,
    elastic: bool = False,
    imports: tuple[str, ...] = (),
    seconds: float | None = None,
    preload: str | None = None,
    check: Callable[[dict[str, Any], Setting], None] | None = None,
    fetch: Mapping[str, Callable[[Any], object]] | None = None,
) -> Callable[[FunctionT], FunctionT]:
    """Declare traits of a job. Optional: any function is a job.

    `version` is part of trial ids; raise it when old results must not be reused. A `distributed` job gets
    a rank for each GPU, and fresh processes for each trial. `seconds` is a trial's typical length, for
    packing trials into SLURM jobs. The module `preload` is imported once per node, before ranks are forked,
    and must not initialise CUDA. `check(params, setting)` raises ValueError to refuse a trial at submission.
    `fetch` maps parameters to functions that download what a value names. Each is called once for each value
    at submission, since compute nodes often have no internet. An `elastic` job can continue from a checkpoint
    that another number of ranks saved. `imports` names parameters whose values may be "module:function": such
    a function is checked at submission, and its code is copied.
    """

    def declare(function: FunctionT) -> FunctionT:
        function.__dict__["sweeplab_traits"] = Traits(
            version, distributed, elastic, imports, seconds, preload, check, fetch or {}
        )
        return function

    return declare


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]
    traits: Traits
    parameters: Parameters


def job_module(name: str) -> str:
    return BUILT_IN.get(name, name).partition(":")[0]


def import_function(name: str) -> Callable[..., Any]:
    """The built-in job of this name, or "module:function" from the current import path."""
    attribute = BUILT_IN.get(name, name).partition(":")[2]
    if not attribute or not all(part.isidentifier() for part in job_module(name).split(".")):
        own = 'Name your own function as "module:function".'
        raise BadInput(f"there is no job {name!r}. {suggestion(name, BUILT_IN)} {own}")
    module = importlib.import_module(job_module(name))
    function = getattr(module, attribute, None)
    if not callable(function):
        own_functions = (k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
        raise BadInput(f"{module.__name__} has no function {attribute!r}. {suggestion(attribute, own_functions)}")
    return cast(Callable[..., Any], function)


def import_job(name: str) -> Job:
    function = import_function(name)
    return Job(function, getattr(function, "sweeplab_traits", Traits()), Parameters(function))


@contextlib.contextmanager
def importing_from(directory: Path) -> Iterator[None]:
    """Import the directory's modules as they are now, and forget them afterwards.

    One Python session may submit edited code, or two projects whose modules have the same names.
    """

    def take_out_its_modules() -> dict[str, Any]:
        entries = {path.name.removesuffix(".py") for path in directory.iterdir()} - {"sweeplab", "__main__"}
        own = {
            name
            for name in entries & sys.modules.keys()
            if (spec := getattr(sys.modules[name], "__spec__", None)) is not None
            and any(Path(place).parent == directory for place in spec.submodule_search_locations or [spec.origin or ""])
        }
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in own}

    earlier, wrote_bytecode = take_out_its_modules(), sys.dont_write_bytecode
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True  # Cached bytecode misses an edit made within the same second.
    importlib.invalidate_caches()
    try:
        with contextlib.chdir(directory), contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        take_out_its_modules()
        sys.modules.update(earlier)
        sys.path.remove(str(directory))
        sys.dont_write_bytecode = wrote_bytecode


def find(load: Callable[[str], FoundT], name: str, directory: Path) -> FoundT:
    """Load a job or a function, looking in `directory` first, with any trouble worded for its author."""
    if name in BUILT_IN:
        return load(name)
    module = job_module(name)
    try:
        with importing_from(directory):
            return load(name)
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            expected = module.removesuffix(".py").replace(".", "/")
            remedy = f'Put {expected}.py in {directory}, and write "module:function", without ".py".'
            raise BadInput(f"there is no module {module!r}. {remedy}") from None
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(str(directory))]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        cause = f"{type(error).__name__}: {error}"
        raise BadInput(f"importing {module} failed{place}, with {cause}. Make it importable here.") from None
