"""The `sketch` job: an Lp sketch of a layer's activations, of a matrix in a file, or of the sphere."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from sweeplab.jobs import sources
from sweeplab.jobs.groups import Data, Group, Order, Positive, Seed, Share, SketchMethod
from sweeplab.sweep.context import Context
from sweeplab.sweep.job import Setting, job

DEFAULT_D = 8
DEFAULT_RATIO = 0.25
MOST_COMPONENTS = 256
MATRIX_SUFFIXES = (".npy", ".safetensors", ".parquet")


class Source(Group):
    """What is sketched. With none of `pretrained`, `basis`, `activations` and `sphere`, it is the parent's model."""

    pretrained: str | None
    layer: int | str
    channel_axis: int | None
    data: Data | None
    calibration: int | None
    basis: Path | None
    activations: Path | None
    tensor: str | None
    sphere: int | None


def rows_to_keep(n: int | None, ratio: float | None, m: int) -> int:
    return n or round((ratio or DEFAULT_RATIO) * m)


def _check(params: dict[str, Any], setting: Setting) -> None:
    origins = ("pretrained", "basis", "activations", "sphere")
    for rivals in (
        ("n", "ratio", "target_epsilon"),
        ("d", "variance"),
        origins,
        ("variance", "basis"),
        ("variance", "sphere"),
    ):
        if len(given := [name for name in rivals if params[name]]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} cannot both be set. Give each its own [[stages.NAME.grid]]")
    if (file := params["basis"] or params["activations"]) and file.suffix.lower() not in MATRIX_SUFFIXES:
        raise ValueError(f"{file} is not a matrix. Give a file that ends in {' or '.join(MATRIX_SUFFIXES)}")
    m, d = params["sphere"], 1 if params["variance"] else params["d"] or DEFAULT_D
    if not (file or m):
        sources.check_subject(params["pretrained"], params["data"], setting, needs_text=False)
        if not params["pretrained"] and isinstance(params["layer"], int):
            m = sources.parent_width([params["layer"]], setting)
    n = rows_to_keep(params["n"], params["ratio"], m) if m and not params["target_epsilon"] else params["n"]
    if too_few := [f"{name} = {count}" for name, count in (("N", n), ("M", m)) if count is not None and count < d]:
        raise ValueError(f"d = {d} is more than {too_few[0]}. Raise n or ratio, lower d, or use `exclude`")


@job(version=1, seconds=10, preload="sweeplab.jobs.sketching", check=_check, fetch=sources.FETCH)
def sketch(
    context: Context,
    d: Annotated[int, Field(ge=1, le=MOST_COMPONENTS)] | None = None,
    variance: Share | None = None,
    p: Order = 1,
    n: PositiveInt | None = None,
    ratio: Share | None = None,
    target_epsilon: Positive | None = None,
    method: SketchMethod = "minimax",
    refit: bool = False,
    seed: Seed = 0,
    layer: int | str = -1,
    channel_axis: int | None = None,
    calibration: PositiveInt | None = None,
    pretrained: str | None = None,
    data: Data | None = None,
    basis: Path | None = None,
    activations: Path | None = None,
    tensor: str | None = None,
    sphere: PositiveInt | None = None,
) -> dict[str, Any]:
    given = locals()
    from sweeplab.jobs.sketching import Fit, measure

    source = Source(**{name: given[name] for name in Source.model_fields})
    return measure(context, source, Fit(d, variance, p, n, ratio, target_epsilon, method, refit, seed))
