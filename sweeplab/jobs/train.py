"""The `train` job: a model of text or images under DeepSpeed, with or without the regularizer."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from sweeplab.jobs import sources
from sweeplab.jobs.deepspeed_config import configuration
from sweeplab.jobs.groups import Data, DeepSpeed, Model, Optimizer, Positive, Regularizer, Seed, Training
from sweeplab.sweep.context import Context
from sweeplab.sweep.job import Setting, job


def _check(params: dict[str, Any], setting: Setting) -> None:
    batch, accumulation, group = params["data"].batch, params["deepspeed"].accumulation, params["regularizer"].group
    if batch % (setting.world_size * accumulation * (group or 1)):
        parts = f"{setting.world_size} ranks" + f" × {accumulation} accumulated parts" * (accumulation > 1)
        groups = f" in groups of {group}" if group else ""
        raise ValueError(f"data.batch: {parts} cannot split {batch} samples{groups}. Use a multiple")
    sources.check_data(params["data"], setting.directory, needs_text=bool(params["model"].pretrained))
    configuration(params["deepspeed"], params["optimizer"], batch, setting.directory)


@job(
    version=1,
    distributed=True,
    elastic=True,
    imports=("model.kind",),
    preload="sweeplab.jobs.train_run",
    check=_check,
    fetch=sources.FETCH,
)
def train(
    context: Context,
    steps: PositiveInt = 200,
    flops: Positive | None = None,
    seed: Seed = 0,
    checkpoint_every: NonNegativeInt = 200,
    model: Model = Model(),
    optimizer: Optimizer = Optimizer(),
    regularizer: Regularizer = Regularizer(),
    deepspeed: DeepSpeed = DeepSpeed(),
    data: Data = Data(),
) -> dict[str, Any] | None:
    from sweeplab.jobs.train_run import run

    training = Training(
        steps=steps,
        flops=flops,
        seed=seed,
        checkpoint_every=checkpoint_every,
        optimizer=optimizer,
        regularizer=regularizer,
        deepspeed=deepspeed,
        data=data,
    )
    return run(model, training, context)
