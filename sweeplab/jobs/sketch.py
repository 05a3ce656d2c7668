"""The `sketch` job: an Lp sketch of one FFN's activations in the model that the parent trial trained."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from sweeplab.sweep.context import Context
from sweeplab.sweep.job import Setting, job

DEFAULT_RATIO = 0.25


def rows_to_keep(n: int | None, ratio: float | None, m: int) -> int:
    return n or round((ratio or DEFAULT_RATIO) * m)


def _check(params: dict[str, Any], setting: Setting) -> None:
    if setting.parent_job != "train":
        raise ValueError('after: this job sketches a trained model. Set `after` to a stage whose job is "train"')
    if params["n"] and params["ratio"]:
        raise ValueError("n and ratio both set N. Give each its own grid: write [[stages.NAME.grid]] twice")
    model, d = setting.parent_params["model"], params["d"]
    if not -model["layers"] <= params["layer"] < model["layers"]:
        raise ValueError(f"layer: the model's layers are 0 to {model['layers'] - 1}. Choose one of them")
    m = model["width"] * model["expansion"]
    if not d <= (n := rows_to_keep(params["n"], params["ratio"], m)) or d > m:
        remedy = "Raise n or ratio, lower d, or leave the point out with `exclude`"
        raise ValueError(f"d = {d} is more than N = {n} or than the layer's M = {m}. {remedy}")


@job(version=1, seconds=5, preload="sweeplab.jobs.sketching", check=_check)
def sketch(
    context: Context,
    d: PositiveInt = 8,
    p: Annotated[float, Field(ge=1, le=64)] = 1,
    n: PositiveInt | None = None,
    ratio: Annotated[float, Field(gt=0, le=1)] | None = None,
    method: Literal["greedy", "leverage"] = "greedy",
    layer: int = -1,
    seed: NonNegativeInt = 0,
) -> dict[str, Any]:
    from sweeplab.jobs.sketching import measure

    model = context.parent_params["model"]
    m = model["width"] * model["expansion"]
    n = rows_to_keep(n, ratio, m)
    return {"n": n, "m": m} | measure(context, layer, d, p, n, method, seed)
