"""From a sketch's source to its basis. Shapes: B tokens, M channels, d dimensions."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from sweeplab.core.activations import Components, Spread, arguments_of, as_tokens
from sweeplab.core.compression.blocks import channel_axis, find_blocks
from sweeplab.jobs import trained
from sweeplab.jobs.loading import cache_name
from sweeplab.jobs.sketch import DEFAULT_D, MOST_COMPONENTS, Source
from sweeplab.sweep.context import Context
from sweeplab.sweep.errors import suggestion

DEVICE = "cuda" if int(os.environ.get("SWEEPLAB_GPUS", 0)) else "cpu"
ROWS_AT_ONCE = 1024
HELD_OUT_TOKENS = 1024
_FILE = "components.safetensors"


class Basis(NamedTuple):
    matrix: Tensor  # M, d
    explained_variance: float | None = None
    held_out: Tensor | None = None  # B, M


def _pieces(path: Path, name: str | None) -> Iterator[Tensor]:
    """A matrix, some rows at a time. In Parquet it is the numeric columns, or one column of lists."""
    if path.suffix.lower() == ".parquet":
        for batch in pq.ParquetFile(path).iter_batches(ROWS_AT_ONCE, columns=[name] if name else None):
            columns = [
                c for key, c in zip(batch.schema.names, batch.columns, strict=True) if not key.startswith("__index")
            ]
            yield torch.from_numpy(np.column_stack([np.stack(c.to_numpy(zero_copy_only=False)) for c in columns]))
        return
    if path.suffix.lower() == ".npy":
        whole = np.load(path, mmap_mode="r")
        shape = whole.shape
    else:
        file = safe_open(path, "pt")
        if (name := name or " or ".join(file.keys())) not in file.keys():  # noqa: SIM118
            raise ValueError(f"{path} holds {', '.join(file.keys())}. Set `tensor` to one of them")
        shape = (whole := file.get_slice(name)).get_shape()
    if len(shape) != 2:
        raise ValueError(f"{path} holds an array of shape {tuple(shape)}, and not a matrix")
    for start in range(0, shape[0], ROWS_AT_ONCE):
        piece = whole[start : min(start + ROWS_AT_ONCE, shape[0])]
        yield piece if isinstance(piece, Tensor) else torch.from_numpy(np.array(piece))


def _of_file(path: Path, name: str | None) -> tuple[Iterator[Tensor], Tensor]:
    """The calibration rows, and the last ones, which are held out."""
    rows = sum(map(len, _pieces(path, name)))
    first_held_out, held_out, start = rows - min(HELD_OUT_TOKENS, max(1, rows // 10)), [], 0
    for piece in _pieces(path, name):
        held_out.append(piece[max(0, first_held_out - start) :].clone())
        start += len(piece)

    def calibration() -> Iterator[Tensor]:
        left = first_held_out
        for piece in _pieces(path, name):
            if left > 0:
                yield as_tokens(piece[:left]).to(DEVICE)
            left -= len(piece)

    return calibration(), as_tokens(torch.cat(held_out))


def _of_model(context: Context, source: Source) -> tuple[Iterator[Tensor], Tensor]:
    model, splits, _ = trained.subject(context, source.pretrained, source.data, causal=False)
    layers, blocks, axis = dict(model.to(DEVICE).named_modules()), find_blocks(model), source.channel_axis
    if isinstance(source.layer, str):
        if source.layer not in layers:
            raise ValueError(f"layer: the model has none named {source.layer!r}. {suggestion(source.layer, layers)}")
        layer = layers[source.layer]
    elif -len(blocks) <= source.layer < len(blocks):
        layer = layers[blocks[source.layer].down]
        axis = channel_axis(layer)
    else:
        raise ValueError(f"layer: the model has {len(blocks)} FFNs that are known as such. Give a layer's name")

    def on(batches: Iterator[Tensor]) -> Iterator[Tensor]:
        for h in arguments_of(model, layer, batches, output=isinstance(source.layer, str)):
            yield as_tokens(h, (1 if h.ndim == 4 else -1) if axis is None else axis)

    held_out = torch.cat(
        [*on(trained.input_batches(splits.valid, HELD_OUT_TOKENS if len(splits.valid.shape) == 1 else 64, DEVICE))]
    )
    spaced = held_out[:: max(1, len(held_out) // HELD_OUT_TOKENS)]
    return on(trained.input_batches(splits.train, source.calibration, DEVICE)), spaced


_load = functools.lru_cache(maxsize=1)(load_file)


def _components(context: Context, source: Source) -> dict[str, Tensor]:
    """Computed by the first trial that needs them. There are none where activations are all zero or not finite."""

    def compute(folder: Path) -> None:
        batches, held_out = (
            _of_file(source.activations, source.tensor) if source.activations else _of_model(context, source)
        )
        spread, found = Spread.of(batches), {"held_out": held_out}
        if 0 < spread.mean_squares.sum() < torch.inf:
            found |= Components.of(spread, MOST_COMPONENTS)._asdict()
        elif source.activations:
            raise ValueError(f"{source.activations} is all zeros, or holds NaN, empty cells or infinite values")
        save_file({name: tensor.contiguous() for name, tensor in found.items()}, folder / _FILE)

    files = [source.data.train, source.data.valid] if source.data else [source.activations]
    parent = None if source.pretrained or source.activations else context.parent_artifacts
    return _load(context.shared(cache_name(source, *files, parent and parent.parts[-2:]), compute) / _FILE, DEVICE)


def _sphere(m: int, d: int) -> Tensor:
    """Evenly spaced on the circle, and otherwise random, but the same for every seed."""
    if d == 2:
        angles = torch.arange(m, dtype=torch.float64) * torch.pi / m
        return torch.stack([angles.cos(), angles.sin()], dim=1)
    return normalize(torch.randn(m, d, dtype=torch.float64, generator=torch.Generator().manual_seed(d)))


def basis_of(context: Context, source: Source, d: int | None, variance: float | None) -> Basis | None:
    """None where training has left no activations to speak of."""
    if source.sphere:
        return Basis(_sphere(source.sphere, d or DEFAULT_D).to(DEVICE))
    if source.basis:
        whole = torch.cat([*_pieces(source.basis, source.tensor)])
        if (d or 0) > whole.shape[1]:
            raise ValueError(f"d = {d} is more than the {whole.shape[1]} columns of {source.basis}")
        return Basis(whole[:, :d].to(DEVICE))
    if "vectors" not in (found := _components(context, source)):
        return None
    components = Components(found["vectors"], found["shares"])
    d = components.needed_for(variance) if variance else d or DEFAULT_D
    return Basis(components.basis(d), float(components.shares[:d].sum()), found["held_out"])
