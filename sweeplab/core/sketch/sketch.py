"""A fitted sketch, its file, and the layer that applies it."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn


class SketchLayer(nn.Module):
    """Maps activations (..., M) to (wⱼ^(1/p) · h_{iⱼ})ⱼ, whose Lp norm is close to theirs on the basis's span."""

    indices: Tensor
    weights: Tensor

    def __init__(self, indices: Any, weights: Any, p: float) -> None:
        super().__init__()
        self.p = p
        self.register_buffer("indices", torch.as_tensor(indices).clone())
        self.register_buffer("weights", torch.as_tensor(weights).float().clone())

    def forward(self, h: Tensor) -> Tensor:
        # In float32, since a tiny row's weight can be beyond half precision while the product is not.
        return (h.index_select(-1, self.indices) * self.weights.float() ** (1 / self.p)).to(h.dtype)


@dataclass(frozen=True, eq=False)
class Sketch:
    """Rows `indices`, ascending, and positive `weights`, with Σⱼ wⱼ|u_{iⱼ}·a|^p close to Σᵢ|uᵢ·a|^p.

    Both are NumPy arrays if the basis was one, and torch tensors otherwise.
    """

    indices: Any
    weights: Any
    p: float
    _measure: Callable[[], float] = field(repr=False)

    @functools.cached_property
    def epsilon(self) -> float:
        """The worst relative error over the basis's span: exact for p = 2, else an adversary's lower bound."""
        return self._measure()

    def layer(self) -> SketchLayer:
        return SketchLayer(self.indices, self.weights, self.p)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As safetensors."""
        tensors = {"indices": torch.as_tensor(self.indices), "weights": torch.as_tensor(self.weights)}
        save_file(tensors, os.fspath(path), {"p": repr(float(self.p)), "epsilon": repr(self.epsilon)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with safe_open(path, "pt") as file:
            p, epsilon = (float(file.metadata()[name]) for name in ("p", "epsilon"))
            return cls(file.get_tensor("indices"), file.get_tensor("weights"), p, functools.partial(float, epsilon))
