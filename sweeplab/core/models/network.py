"""Transformer, gMLP, MLP and CNN, each as a causal language model or as an image classifier."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from sweeplab.core.models.layers import (
    ACTIVATIONS,
    NORMS,
    Attention,
    CausalConvolution,
    FeedForward,
    GridConvolution,
    SpatialGate,
)

CONTEXT = 8  # The tokens that the MLP's stem, or one causal convolution, looks at.


@dataclass(frozen=True)
class Architecture:
    """Each FFN is `expansion` times as wide as the model. Images are cut into squares of `patch` pixels."""

    kind: Literal["transformer", "gmlp", "mlp", "cnn"] = "transformer"
    width: int = 48
    layers: int = 2
    heads: int = 4
    expansion: int = 4
    activation: str = "gelu"
    norm: str = "layernorm"
    qk_norm: bool = False
    split_gate: bool = True
    dropout: float = 0.0
    patch: int = 4


class _Residual(nn.Module):
    def __init__(self, design: Architecture, body: nn.Module) -> None:
        super().__init__()
        self.norm, self.body = NORMS[design.norm](design.width), body
        self.dropout = nn.Dropout(design.dropout) if design.dropout else None

    def forward(self, x: Tensor) -> Tensor:
        update = self.body(self.norm(x))
        return torch.add(x, self.dropout(update) if self.dropout else update)


def _block(design: Architecture, positions: int, rows: int | None) -> nn.Module:
    """`rows` is that of the grid of an image's patches, and None for text."""
    width, hidden, causal, block, gate = design.width, design.expansion * design.width, not rows, nn.Sequential(), None
    if design.kind == "transformer":
        block.add_module(
            "mixer", _Residual(design, Attention(width, design.heads, causal=causal, qk_norm=design.qk_norm))
        )
    elif design.kind == "cnn":
        convolution = GridConvolution(width, rows) if rows else CausalConvolution(width, width, CONTEXT, groups=width)
        block.add_module("mixer", _Residual(design, convolution))
    elif design.kind == "gmlp":
        gate = SpatialGate(positions, NORMS[design.norm](hidden // 2) if design.split_gate else None, causal=causal)
    block.add_module("ffn", _Residual(design, FeedForward(width, hidden, ACTIVATIONS[design.activation](), gate)))
    return block


class Network(nn.Module):
    """Maps tokens (B, T) to logits (B, T, outputs), or images (B, channels, height, width) to (B, outputs).

    `shape` is that of one sample: (T,) or (channels, height, width).
    """

    def __init__(self, design: Architecture, shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        width, self.is_text = design.width, len(shape) == 1
        self.stem: nn.Module
        if self.is_text:
            rows, positions, self.stem = None, shape[0], nn.Embedding(outputs, width)
            if design.kind == "mlp":
                self.stem = nn.Sequential(self.stem, CausalConvolution(width, width, CONTEXT))
        else:
            patch = (shape[1], shape[2]) if design.kind == "mlp" else (design.patch, design.patch)
            if shape[1] % patch[0] or shape[2] % patch[1]:
                raise ValueError(f"patches of {design.patch} pixels do not tile images of {shape[1]} × {shape[2]}")
            rows, self.stem = shape[1] // patch[0], nn.Conv2d(shape[0], width, patch, stride=patch)
            positions = rows * (shape[2] // patch[1])
        self.positions = nn.Embedding(positions, width) if design.kind == "transformer" else None
        self.blocks = nn.Sequential(*(_block(design, positions, rows) for _ in range(design.layers)))
        self.norm = NORMS[design.norm](width)
        self.head = nn.Linear(width, outputs)

    def forward(self, samples: Tensor) -> Tensor:
        x = self.stem(samples) if self.is_text else self.stem(samples).flatten(2).mT
        if self.positions:
            x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        x = self.norm(self.blocks(x))
        logits: Tensor = self.head(x if self.is_text else x.mean(1))
        return logits
