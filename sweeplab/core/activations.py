"""Recording a model's activations, and finding the subspace that they mostly lie in."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def recorded(layers: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """A list that receives the outputs of these layers, in the order in which they run."""
    outputs: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: outputs.append(output)))
        yield outputs


def principal_basis(activations: Tensor, d: int) -> tuple[Tensor, float]:
    """The top d right singular vectors of `activations` (B, M), as (M, d), by randomized SVD.

    Also returns the share of the squared norm that they explain. Nothing is centred, since the sketch acts
    on the activations as they are.
    """
    # Huge activations, as in a run that blew up, would overflow when squared.
    scaled = activations / activations.abs().max().clamp_min(torch.finfo(activations.dtype).tiny)
    with torch.random.fork_rng(devices=[scaled.device] if scaled.is_cuda else []):
        torch.manual_seed(0)
        _, values, vectors = torch.svd_lowrank(scaled, q=min(2 * d + 16, *scaled.shape), niter=4)
    return vectors[:, :d], float(values[:d].square().sum() / scaled.square().sum())
