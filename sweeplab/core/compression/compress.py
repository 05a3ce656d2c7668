"""`compress`: one call that narrows a model's wide blocks."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from sweeplab.core.activations import Components, Spread, arguments_of, as_tokens
from sweeplab.core.compression import folding
from sweeplab.core.compression.blocks import Block, channel_axis, find_blocks, keep_channels, matrix, set_down
from sweeplab.core.sites import norm_layers
from sweeplab.core.sketch.fit import METHODS, Method, fit_sketch
from sweeplab.core.sketch.sketch import Sketch

Fold = Literal["least-squares", "weighted", "basis"]


@dataclass(frozen=True)
class Narrowed:
    """What became of one block. `sketch` is None where channels were chosen without one."""

    block: Block
    m: int
    kept: Tensor
    sketch: Sketch | None = None
    explained_variance: float | None = None


@dataclass(frozen=True)
class _Compression:
    model: nn.Module
    batches: Sequence[Tensor]
    method: Method | Literal["omp"]
    fold: Fold
    fill: bool
    d: int
    p: float
    seed: int

    def _wide(self, model: nn.Module, block: Block) -> Iterator[Tensor]:
        down = model.get_submodule(block.down)
        return (as_tokens(h, channel_axis(down)) for h in arguments_of(model, down, self.batches))

    def _choose(self, spread: Spread, weight: Tensor, n: int) -> tuple[Tensor, Sketch | None, Components | None]:
        sketch = components = None
        if self.method == "omp":
            start = []
        elif self.method == "magnitude" and self.fold == "least-squares":
            start = spread.mean_squares.topk(n).indices.tolist()
        else:
            components = Components.of(spread, self.d)
            sketch = fit_sketch(components.basis(self.d), self.p, n, self.method, seed=self.seed)
            start = sketch.indices.tolist()
        if len(start) < n and self.fold == "least-squares" and (self.fill or self.method == "omp"):
            start = folding.matching_pursuit(spread, weight, start, n)
        return torch.tensor(sorted(start), device=weight.device), sketch, components

    def narrow(self, block: Block, n: int) -> Narrowed:
        down = self.model.get_submodule(block.down)
        weight, spread = matrix(down).double(), Spread.of(self._wide(self.model, block))
        if not spread.covariance.isfinite().all():
            raise ValueError(f"the activations before {block.down} are not finite")
        m, (kept, sketch, components) = weight.shape[1], self._choose(spread, weight, n)
        if sketch and components and self.fold == "basis":
            folded = folding.through_basis(weight, kept, sketch.weights, components.basis(self.d).double())
        elif sketch and self.fold == "weighted":
            folded = folding.weighted(weight, kept, sketch.weights)
        elif norm_layers(self.model).keys() & set(block.producers):
            # A norm across channels, as in gMLP, changes the ones that are kept. So regress on what they become.
            keep_channels(narrow := copy.deepcopy(self.model), block, kept, m)
            pairs = zip(self._wide(self.model, block), self._wide(narrow, block), strict=True)
            both = Spread.of(torch.cat(pair, dim=1) for pair in pairs)
            folded = folding.least_squares(both, weight, m + torch.arange(len(kept), device=kept.device))
        else:
            folded = folding.least_squares(spread, weight, kept)
        keep_channels(self.model, block, kept, m)
        set_down(down, *folded)
        return Narrowed(block, m, kept, sketch, float(components.shares.sum()) if components else None)


def compress(
    model: nn.Module,
    batches: Sequence[Tensor],
    ratio: float = 0.5,
    *,
    blocks: Sequence[Block] | None = None,
    method: Method | Literal["omp"] = "minimax",
    fill: bool = True,
    fold: Fold = "least-squares",
    d: int = 16,
    p: float = 2,
    seed: int = 0,
) -> list[Narrowed]:
    """Keep this share of the channels of each wide block, in place. `batches` are inputs of the model.

    `blocks` defaults to all that `find_blocks` gives. Each is calibrated on the model as the earlier ones have
    left it. Channels are chosen by a sketch of their top d components, whose spare budget OMP then fills; or
    by `omp` alone. The folds other than least squares use the sketch only, and are there for comparison.
    """
    if not 0 < ratio <= 1:
        raise ValueError(f"ratio must be above 0 and at most 1, not {ratio!r}")
    if method not in (*METHODS, "omp") or fold not in ("least-squares", "weighted", "basis"):
        raise ValueError(f"there is no method {method!r} with a fold {fold!r}")
    if method == "omp" and fold != "least-squares":
        raise ValueError("omp gives no weights, so it needs the least-squares fold")
    if not (blocks := find_blocks(model) if blocks is None else blocks):
        raise ValueError("no wide block was found: name one, as blocks=[Block(('up',), 'down')]")
    compression = _Compression(model, list(batches), method, fold, fill, d, p, seed)
    widths = [matrix(model.get_submodule(block.down)).shape[1] for block in blocks]
    if method != "omp" and (fewest := round(ratio * min(widths))) < d and ratio < 1:
        raise ValueError(f"{fewest} channels cannot span d = {d} dimensions: raise the ratio or lower d")
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        return [
            compression.narrow(block, n) if (n := max(1, round(ratio * m))) < m else Narrowed(block, m, torch.arange(m))
            for block, m in zip(blocks, widths, strict=True)
        ]
    finally:
        for module, training in modes.items():
            module.training = training
