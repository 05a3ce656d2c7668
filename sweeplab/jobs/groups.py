"""The groups of parameters that the built-in jobs share. docs/training.md explains each one."""

import importlib.resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from sweeplab.sweep.errors import suggestion

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Order = Annotated[float, Field(ge=1, le=64)]
SketchMethod = Literal["minimax", "greedy", "published", "published-adam", "magnitude", "uniform", "leverage", "lewis"]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

KINDS = ("transformer", "gmlp", "mlp", "cnn")
# Python's own manual: real text that every installation has.
PYTHON_MANUAL = Path(str(importlib.resources.files("pydoc_data") / "topics.py"))


class Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Model(Group):
    kind: str = "transformer"
    pretrained: str | None = None
    options: dict[str, Any] | None = None
    width: PositiveInt = 48
    layers: PositiveInt = 2
    heads: PositiveInt = 4
    expansion: PositiveInt = 4
    activation: Literal["gelu", "relu", "softsign"] = "gelu"
    norm: Literal["layernorm", "rmsnorm", "none"] = "layernorm"
    qk_norm: bool = False
    split_gate: bool = True
    dropout: Fraction = 0.0
    patch: PositiveInt = 4

    @property
    def is_built_in(self) -> bool:
        return self.kind in KINDS and not self.pretrained

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.kind not in KINDS and ":" not in self.kind:
            raise ValueError(
                f'there is no kind {self.kind!r}. {suggestion(self.kind, KINDS)} Or give "module:function"'
            )
        changed = [name for name, field in Model.model_fields.items() if getattr(self, name) != field.default]
        if self.pretrained and (ignored := [name for name in changed if name != "pretrained"]):
            raise ValueError(f"a pretrained model has its own {ignored[0]}. Leave that out")
        if self.is_built_in and self.options:
            raise ValueError('options are for a kind of your own, "module:function". Remove them')
        if self.kind == "transformer" and self.width % self.heads:
            raise ValueError(f"{self.heads} heads cannot split a width of {self.width}. Change one of the two")
        if self.kind in KINDS[1:] and self.qk_norm:
            raise ValueError(
                f"a {self.kind} has no attention for qk_norm to act on. Leave the point out with `exclude`"
            )
        if self.kind == "gmlp" and self.split_gate and self.width * self.expansion % 2:
            raise ValueError("the gate splits width × expansion in halves. Make that even")
        return self


class Optimizer(Group):
    kind: Literal["adamw", "sgd"] = "adamw"
    lr: Positive = 0.003
    lr_factor: Positive = 1.0
    warmup: NonNegativeInt = 0
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    beta1: Fraction = 0.9  # SGD's momentum too.
    beta2: Fraction = 0.999
    weight_decay: NonNegative = 0.0
    clip: Positive | None = None
    z_loss: NonNegative = 0.0


class Regularizer(Group):
    """What is None takes the preset's value. TOML has no null, so "none" stands for no preset and no cap."""

    preset: Literal["tail", "published", "none"] | None = None
    weight: NonNegative = 1.0
    orders: Annotated[list[Annotated[float, Field(ge=1, le=32)]], Field(min_length=1)] | None = None
    cap: Positive | Literal["theory", "none"] | None = None
    eps: Positive | None = None
    stop_gradient: bool | None = None
    margin: NonNegative = 0.05
    beta: Positive = 50.0
    a: Positive = 1.0
    b: Positive = 1.0
    c0: Positive = 1.0
    sites: Annotated[list[str], Field(min_length=1)] | None = None
    before: bool = False
    group: PositiveInt | None = None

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
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    accumulation: PositiveInt = 1
    config: Path | None = None


class Noise(Group):
    source: NonNegativeInt = 0
    target: NonNegativeInt = 1
    rate: Annotated[float, Field(ge=0, le=1)] = 0.0


class Data(Group):
    train: Annotated[Literal["wikitext-2", "cifar-10"] | Path, Field(union_mode="left_to_right")] = PYTHON_MANUAL
    valid: Path | None = None
    column: str | None = None
    tokenizer: str | None = None
    batch: PositiveInt = 8  # Samples in a step, over all ranks together.
    sequence: PositiveInt = 32
    train_size: PositiveInt | None = None
    valid_size: PositiveInt = 16_384
    noise: Noise = Noise()


class Training(Group):
    """What the training loop needs to know."""

    steps: int
    flops: float | None = None
    seed: int
    checkpoint_every: int
    optimizer: Optimizer
    regularizer: Regularizer = Regularizer()
    deepspeed: DeepSpeed = DeepSpeed()
    data: Data
