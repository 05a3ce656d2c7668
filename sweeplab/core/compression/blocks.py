"""Finding a model's wide blocks, and changing the size of their layers. Shapes: M channels, N of them kept."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn


class Block(NamedTuple):
    """By name: the layers that have a slice for each wide channel, and the linear layer that reads them all."""

    producers: tuple[str, ...]
    down: str


# As the usual libraries name them, within one module. The last is `down`.
_LAYOUTS = [
    ("up", "gate.norm", "down"),
    ("up", "down"),
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("c_fc", "c_proj"),
    ("fc1", "fc2"),
    ("dense_h_to_4h", "dense_4h_to_h"),
    ("linear1", "linear2"),
    ("pwconv1", "pwconv2"),
    ("intermediate.dense", "output.dense"),
]
_ELEMENTWISE = (
    nn.GELU,
    nn.ReLU,
    nn.SiLU,
    nn.Softsign,
    nn.Tanh,
    nn.LeakyReLU,
    nn.Dropout,
    nn.BatchNorm1d,
    nn.BatchNorm2d,
)


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer with its weight stored as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D"


def _is_pointwise(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        return set(layer.kernel_size) == {1} and layer.groups == 1 and not any(layer.padding)
    return isinstance(layer, nn.Linear) or _is_transposed(layer)


def matrix(layer: nn.Module) -> Tensor:
    """A pointwise layer's weight, as (outputs, inputs)."""
    weight = layer.get_parameter("weight").detach()
    return weight.T if _is_transposed(layer) else weight.flatten(1)


def channel_axis(layer: nn.Module) -> int:
    return 1 if isinstance(layer, nn.Conv1d | nn.Conv2d) else -1


def _in_sequence(sequence: nn.Sequential) -> Iterator[tuple[str, ...]]:
    run: list[str] = []
    for name, layer in sequence.named_children():
        if _is_pointwise(layer):
            outputs, inputs = matrix(layer).shape
            if run and inputs > outputs:
                yield (*run, name)
            run = [name] if outputs > inputs else []
        elif run:
            run = [*run, name] if isinstance(layer, _ELEMENTWISE) else []


def find_blocks(model: nn.Module) -> list[Block]:
    """The FFNs, plain or gated, and the pairs of 1 × 1 convolutions in an nn.Sequential, in the model's order."""
    layers, blocks = dict(model.named_modules()), []
    for name, module in layers.items():
        prefix = f"{name}." if name else ""
        known = [layout for layout in _LAYOUTS if all(prefix + part in layers for part in layout)][:1]
        for *producers, down in _in_sequence(module) if isinstance(module, nn.Sequential) else known:
            if _is_pointwise(layers[prefix + down]) and _is_pointwise(layers[prefix + producers[0]]):
                blocks.append(Block(tuple(prefix + part for part in producers), prefix + down))
    return blocks


def _replace(layer: nn.Module, name: str, value: Tensor) -> None:
    """Give a layer a tensor of another shape, and correct the sizes that it keeps beside it."""
    is_buffer = name in dict(layer.named_buffers(recurse=False))
    setattr(layer, name, value.contiguous() if is_buffer else nn.Parameter(value.contiguous()))
    outputs, inputs = matrix(layer).shape if _is_pointwise(layer) else (len(value), len(value))
    sizes: dict[str, object] = {
        "normalized_shape": (outputs,),
        **dict.fromkeys(["in_features", "in_channels", "nx"], inputs),
    }
    sizes |= dict.fromkeys(["out_features", "out_channels", "num_features", "nf"], outputs)
    for attribute in sizes.keys() & vars(layer).keys():
        setattr(layer, attribute, sizes[attribute])


def keep_channels(model: nn.Module, block: Block, kept: Tensor, m: int) -> None:
    """In the block's producers. One that makes two halves of M channels keeps the same ones of each."""
    for layer in map(model.get_submodule, block.producers):
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            if tensor.ndim:
                axis = int(_is_transposed(layer) and tensor.ndim == 2)
                indices = torch.cat([kept + start for start in range(0, tensor.shape[axis], m)])
                _replace(layer, name, tensor.detach().index_select(axis, indices))


def set_down(layer: nn.Module, weight: Tensor, offset: Tensor) -> None:
    """Give it the matrix (outputs, N), and add `offset` to its bias."""
    old, bias = layer.get_parameter("weight"), getattr(layer, "bias", None)
    _replace(
        layer, "weight", (weight.T if _is_transposed(layer) else weight.reshape(*weight.shape, *old.shape[2:])).to(old)
    )
    _replace(layer, "bias", offset.to(old) + (0 if bias is None else bias.detach()))


@torch.no_grad()
def assign(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load parameters and buffers, resizing the layers that were compressed."""
    own: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    if missing := own.keys() - tensors.keys():
        raise ValueError(f"these weights are for another model: they lack {min(missing)}")
    if extra := [name for name in tensors if name not in own and name.removesuffix("bias") + "weight" not in own]:
        raise ValueError(f"these weights are for another model: it has no {min(extra)}")  # A fold may add a bias.
    for name, tensor in sorted(tensors.items(), reverse=True):
        path, _, attribute = name.rpartition(".")
        if name in own and own[name].shape == tensor.shape:
            own[name].copy_(tensor)
        else:
            _replace(model.get_submodule(path), attribute, tensor.to(next(iter(own.values())).device, copy=True))


def save_compressed(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """As safetensors."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors}, os.fspath(path))


def load_compressed(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Turn a model of the original architecture into the compressed one in the file."""
    assign(model, load_file(path))
    return model
