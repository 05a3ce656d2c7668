"""Attaching the regularizer to any model: finding its norm layers, and recording what passes through them."""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sweeplab.core.moment_window import MomentWindow

# By name, since libraries define their own, such as LlamaRMSNorm and T5LayerNorm, from nn.Module.
_NORM_CLASS = re.compile(r"(Layer|RMS|^No)Norm", re.IGNORECASE)


def norm_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__) and not [*module.children()]
    }


class Sites:
    """Records the activations at a model's norm layers during each call of the model.

    `patterns` choose among the layers' names, as in "*.ln_2". `copy` guards against a model that goes on to
    change an activation in place.
    """

    def __init__(
        self, model: nn.Module, patterns: str | Sequence[str] = "*", *, before: bool = False, copy: bool = True
    ) -> None:
        layers, self._before, self._copy = norm_layers(model), before, copy
        patterns = [patterns] if isinstance(patterns, str) else patterns
        for pattern in patterns:
            if not fnmatch.filter(layers, pattern):
                raise ValueError(f"no norm layer is named {pattern!r}. The model's are: {', '.join(layers) or 'none'}")
        self.names = [name for name in layers if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
        self._recorded: list[Tensor] = []
        self._stand_ins: dict[str, list[Tensor]] = {}
        self._recording = self._with_gradient = False
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(model.register_forward_pre_hook(self._begin))
        for name in self.names:
            self._hooks.enter_context(layers[name].register_forward_hook(functools.partial(self._see, name)))
        self._hooks.enter_context(model.register_forward_hook(self._end, always_call=True))

    def _begin(self, *_: Any) -> None:
        self._recorded, self._stand_ins = [], {}
        self._recording, self._with_gradient = True, torch.is_grad_enabled()

    def _end(self, *_: Any) -> None:
        self._recording = False

    def _see(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        h = inputs[0] if self._before else output
        if self._recording:
            h = h.clone() if self._copy else h
            # Reentrant activation checkpointing makes no graph on its first run. A leaf stands in for the site.
            if self._with_gradient and not torch.is_grad_enabled():
                h = h.detach().requires_grad_()
                self._stand_ins.setdefault(name, []).append(h)
            self._recorded.append(h)
        elif self._stand_ins.get(name) and h.requires_grad:  # Its second run, by when the leaf has its gradient.
            pull = self._stand_ins[name].pop().grad
            h.register_hook(lambda gradient: gradient if pull is None else gradient + pull)

    def take(self) -> list[Tensor]:
        """The activations of the model's last call."""
        recorded, self._recorded = self._recorded, []
        if not recorded:
            raise RuntimeError("no site has been recorded: call the model, as model(...), once before each penalty")
        return recorded

    def remove(self) -> None:
        self._hooks.close()


class AttachedWindow:
    """What `attach` returns. `statistics` has the figures of `MomentWindow.measure` for the last penalty."""

    def __init__(self, window: MomentWindow, sites: Sites, monitor: bool) -> None:
        self.window, self.sites, self.monitor = window, sites, monitor
        self.statistics: dict[str, Tensor] = {}

    def penalty(self, mask: Tensor | None = None) -> Tensor:
        """For the model's last call; 0 when only monitoring. `mask` is false or 0 at padding."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.monitor):
            self.statistics = self.window.measure(self.sites.take(), mask)
        penalty = self.statistics.pop("penalty")
        return torch.zeros_like(penalty) if self.monitor else penalty

    def remove(self) -> None:
        self.sites.remove()


def attach(
    model: nn.Module,
    window: MomentWindow | None = None,
    *,
    sites: str | Sequence[str] = "*",
    before: bool = False,
    monitor: bool = False,
) -> AttachedWindow:
    """Watch the model's norm layers, or those whose names match `sites`, just after the norm or `before` it.

    Attach before compiling. With `monitor` the statistics are taken, and nothing is penalised.
    """
    return AttachedWindow(window or MomentWindow(), Sites(model, sites, before=before), monitor)
