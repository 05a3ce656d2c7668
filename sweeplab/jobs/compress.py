"""The `compress` job: narrow a model's FFNs, perhaps fine-tune it, and measure what that gains and costs."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from sweeplab.jobs import sources
from sweeplab.jobs.deepspeed_config import configuration
from sweeplab.jobs.groups import Data, DeepSpeed, Group, Optimizer, Order, Seed, Share, SketchMethod
from sweeplab.sweep.context import Context
from sweeplab.sweep.job import Setting, job


class Finetune(Group):
    steps: NonNegativeInt = 0
    checkpoint_every: NonNegativeInt = 200
    optimizer: Optimizer = Optimizer(lr=1e-4)
    deepspeed: DeepSpeed = DeepSpeed()


class Compression(Group):
    """The job's parameters, as one value."""

    ratio: float
    layers: list[int] | None
    method: SketchMethod | Literal["omp"]
    fill: bool
    fold: Literal["least-squares", "weighted", "basis"]
    d: int
    p: float
    seed: int
    calibration: int | None
    pretrained: str | None
    data: Data | None
    finetune: Finetune


def _check(params: dict[str, Any], setting: Setting) -> None:
    sources.check_subject(params["pretrained"], params["data"], setting, needs_text=True)
    if params["method"] == "omp" and params["fold"] != "least-squares":
        raise ValueError("fold: omp gives no weights, so it needs least-squares. Leave the point out with `exclude`")
    m = None if params["pretrained"] else sources.parent_width(params["layers"] or [], setting)
    if m and params["method"] != "omp" and (n := round(params["ratio"] * m)) < min(m, params["d"]):
        raise ValueError(f"d = {params['d']} is more than N = {n}. Raise ratio, or lower d")
    tuning = params["finetune"]
    batch = (params["data"] or Data()).batch if params["pretrained"] else setting.parent_params["data"]["batch"]
    if tuning.steps and batch % (parts := setting.world_size * tuning.deepspeed.accumulation):
        raise ValueError(f"finetune: {parts} ranks and accumulated parts cannot split {batch} samples. Use a divisor")
    configuration(tuning.deepspeed, tuning.optimizer, batch, setting.directory)


@job(version=1, distributed=True, elastic=True, preload="sweeplab.jobs.compressing", check=_check, fetch=sources.FETCH)
def compress(
    context: Context,
    ratio: Share = 0.5,
    layers: Annotated[list[int], Field(min_length=1)] | None = None,
    method: SketchMethod | Literal["omp"] = "minimax",
    fill: bool = True,
    fold: Literal["least-squares", "weighted", "basis"] = "least-squares",
    d: PositiveInt = 16,
    p: Order = 2,
    seed: Seed = 0,
    calibration: PositiveInt | None = None,
    pretrained: str | None = None,
    data: Data | None = None,
    finetune: Finetune = Finetune(),
) -> dict[str, Any] | None:
    given = locals()
    from sweeplab.jobs.compressing import run

    return run(Compression(**{name: given[name] for name in Compression.model_fields}), context)
