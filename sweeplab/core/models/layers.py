"""The parts that blocks are made of. Shapes: B samples, T positions."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention


class NoNorm(nn.Identity):
    """Stands where a norm layer would, so that the regularizer has the same sites without one."""


NORMS = {"layernorm": nn.LayerNorm, "rmsnorm": nn.RMSNorm, "none": NoNorm}
ACTIVATIONS = {"gelu": nn.GELU, "relu": nn.ReLU, "softsign": nn.Softsign}


class Attention(nn.Module):
    """With `qk_norm`, queries and keys have unit RMS, which bounds the logits."""

    def __init__(self, width: int, heads: int, *, causal: bool, qk_norm: bool) -> None:
        super().__init__()
        self.heads, self.causal, self.qk_norm = heads, causal, qk_norm
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.query_key_value(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.qk_norm:
            query, key = (rms_norm(each, each.shape[-1:], eps=1e-6) for each in (query, key))
        mixed = scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


class CausalConvolution(nn.Conv1d):
    """Mixes each position with the ones before it."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(pad(x.mT, (self.kernel_size[0] - 1, 0))).mT


class GridConvolution(nn.Conv2d):
    """Depthwise and 3 × 3, over positions that form a grid of so many rows."""

    def __init__(self, width: int, rows: int) -> None:
        super().__init__(width, width, 3, padding=1, groups=width)
        self.rows = rows

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT.unflatten(2, (self.rows, -1))).flatten(2).mT


class SpatialGate(nn.Module):
    """gMLP's gating unit: Z₁ ⊙ (W·norm(Z₂) + b) on the two halves of Z, or unsplit, Z ⊙ (W·Z + b).

    W mixes positions. It starts near 0 and b at 1, so that a block starts as a token-wise FFN.
    """

    def __init__(self, positions: int, norm: nn.Module | None, *, causal: bool) -> None:
        super().__init__()
        self.norm, self.causal = norm, causal
        self.weight = nn.Parameter(torch.empty(positions, positions).uniform_(-1, 1) * 1e-3 / positions)
        self.bias = nn.Parameter(torch.ones(positions, 1))

    def forward(self, z: Tensor) -> Tensor:
        length = z.shape[1]
        weight = self.weight[:length, :length]
        passed, gating = (z, z) if self.norm is None else z.chunk(2, dim=2)
        gating = gating if self.norm is None else self.norm(gating)
        return passed * ((weight.tril() if self.causal else weight) @ gating + self.bias[:length])


class FeedForward(nn.Module):
    """On a grid of positions, its two linear layers are 1 × 1 convolutions."""

    def __init__(self, width: int, hidden: int, activation: nn.Module, gate: SpatialGate | None = None) -> None:
        super().__init__()
        self.up, self.activation, self.gate = nn.Linear(width, hidden), activation, gate
        self.down = nn.Linear(hidden // 2 if gate and gate.norm else hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.up(x))
        update: Tensor = self.down(self.gate(hidden) if self.gate else hidden)
        return update
