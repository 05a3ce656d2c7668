"""The `train` job: a byte-level transformer under DeepSpeed, with or without the regularizer."""

import importlib.resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from sweeplab.sweep.context import Context
from sweeplab.sweep.inputs import locate
from sweeplab.sweep.job import Setting, job

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

# Python's own manual: real text that every installation has.
PYTHON_MANUAL = Path(str(importlib.resources.files("pydoc_data") / "topics.py"))
HELD_OUT_SHARE = 10  # Without `data.valid`, the last tenth of `data.train` is kept for validation.


class Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Model(Group):
    width: PositiveInt = 48
    layers: PositiveInt = 2
    heads: PositiveInt = 4
    expansion: PositiveInt = 4

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads cannot split a width of {self.width}. Change one of the two")
        return self


class Optimizer(Group):
    """AdamW at a constant learning rate."""

    lr: Positive = 0.003
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    weight_decay: NonNegative = 0.0
    clip: Positive | None = None


class Regularizer(Group):
    """`orders` and `cap` default to the preset's. TOML has no null, so "none" stands for it."""

    preset: Literal["tail", "published", "none"] | None = None
    weight: NonNegative = 1.0
    orders: Annotated[list[Annotated[float, Field(ge=1, le=32)]], Field(min_length=1)] | None = None
    cap: Positive | Literal["theory", "none"] | None = None

    @field_validator("preset")
    @classmethod
    def _none_is_unset(cls, preset: str | None) -> str | None:
        return None if preset == "none" else preset

    @model_validator(mode="after")
    def _some_order_is_left(self) -> Self:
        lowest = min(self.orders or [4 if self.preset == "tail" else 2])
        if self.preset and isinstance(self.cap, float) and self.cap < lowest:
            raise ValueError(f"a cap of {self.cap:g} leaves none of the orders. Raise it to {lowest:g} or more")
        return self


class DeepSpeed(Group):
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0


class Data(Group):
    train: Path = PYTHON_MANUAL
    valid: Path | None = None
    batch: PositiveInt = 8  # Sequences in a step, over all ranks together.
    sequence: PositiveInt = 32
    valid_tokens: PositiveInt = 16_384


class Training(Group):
    """The job's parameters, as one value."""

    steps: int
    seed: int
    checkpoint_every: int
    model: Model
    optimizer: Optimizer
    regularizer: Regularizer
    deepspeed: DeepSpeed
    data: Data


def _check(params: dict[str, Any], setting: Setting) -> None:
    data: Data = params["data"]
    if data.batch % setting.world_size:
        raise ValueError(f"data.batch: {setting.world_size} ranks cannot split {data.batch} sequences. Use a multiple")
    shortest = (data.sequence + 1) * (1 if data.valid else HELD_OUT_SHARE)
    for key, written in (("train", data.train), ("valid", data.valid)):
        if written and (not (path := locate(written, setting.directory)).is_file() or path.stat().st_size < shortest):
            raise ValueError(f"data.{key}: {path} is not a text file of at least {shortest} bytes. Give one that is")


@job(version=1, distributed=True, preload="sweeplab.jobs.training", check=_check)
def train(
    context: Context,
    steps: PositiveInt = 200,
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0,
    checkpoint_every: NonNegativeInt = 200,
    model: Model = Model(),
    optimizer: Optimizer = Optimizer(),
    regularizer: Regularizer = Regularizer(),
    deepspeed: DeepSpeed = DeepSpeed(),
    data: Data = Data(),
) -> dict[str, Any] | None:
    from sweeplab.jobs.training import run

    training = Training(
        steps=steps,
        seed=seed,
        checkpoint_every=checkpoint_every,
        model=model,
        optimizer=optimizer,
        regularizer=regularizer,
        deepspeed=deepspeed,
        data=data,
    )
    return run(training, context)
