"""Measuring a model: its loss and predictions on held-out samples, and the arithmetic that it takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from sweeplab.core.data.samples import Batch


def logits_of(output: Any) -> Tensor:
    """In float32, from a model that returns them bare or as Hugging Face's do."""
    logits: Tensor = getattr(output, "logits", output)
    return logits.float()


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, -2), targets.to(logits.device).flatten())


class Evaluation(NamedTuple):
    loss: float
    predictions: Tensor


@torch.no_grad()
def evaluate(forward: Callable[[Tensor], Tensor], samples: Batch, size: int) -> Evaluation:
    """In batches of `size` samples."""
    total, predictions = 0.0, []
    for inputs, targets in samples.split(size):
        logits = forward(inputs)
        total += float(mean_loss(logits, targets)) * len(inputs)
        predictions.append(logits.argmax(-1).cpu() if targets.ndim == 1 else targets[:0])
    return Evaluation(total / len(samples.inputs), torch.cat(predictions))


@torch.no_grad()
def check_causal(model: nn.Module, tokens: Tensor) -> None:
    """Refuse a language model that looks ahead, whose loss would mean nothing. `tokens` is one sample, (1, T)."""
    half = tokens.shape[1] // 2
    changed = torch.cat([tokens[:, :half], (tokens[:, half:] - 1).abs()], dim=1)
    first, second = logits_of(model.eval()(torch.cat([tokens, changed])))[:, :half]
    if half and (first - second).abs().max() > 1e-4 * first.abs().max():
        raise ValueError("this model is not causal: its predictions depend on later tokens")


def forward_flops(model: nn.Module, inputs: Tensor) -> int:
    """Of its matrix products and convolutions. Attention is spelt out, so that every device counts the same."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(inputs)
    return int(counter.get_total_flops())
