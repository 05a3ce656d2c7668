"""Batches of text and of images. They depend on seed and step alone, so a resumed run needs no reader state."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor

    def split(self, size: int) -> list["Batch"]:
        return [Batch(*pair) for pair in zip(self.inputs.split(size), self.targets.split(size), strict=True)]


@dataclass(frozen=True)
class Corpus:
    """A stream of tokens. A sample is `sequence` of them, and its targets are the next token at each."""

    tokens: NDArray[Any]
    sequence: int
    outputs: int = 256

    def __post_init__(self) -> None:
        if len(self.tokens) <= self.sequence:
            raise ValueError(f"a text of {len(self.tokens)} tokens is too short for sequences of {self.sequence}")

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, tokens=self.tokens[part])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.sequence,)

    def batch(self, size: int, seed: int, step: int) -> Batch:
        return self.at(np.random.default_rng([seed, step]).integers(len(self) - self.sequence, size=size))

    def spaced(self, tokens: int) -> NDArray[np.int64]:
        """The starts of evenly spaced samples with about so many targets, or of the whole text if it is shorter."""
        count = max(1, min(tokens, len(self) - 1) // self.sequence)
        return np.linspace(0, len(self) - self.sequence - 1, count, dtype=np.int64)

    def spread(self, tokens: int) -> Batch:
        return self.at(self.spaced(tokens))

    def at(self, starts: NDArray[np.int64]) -> Batch:
        windows = torch.from_numpy(self.tokens[starts[:, None] + np.arange(self.sequence + 1)].astype(np.int64))
        return Batch(windows[:, :-1], windows[:, 1:])


@dataclass(frozen=True)
class Images:
    """`pixels` (count, channels, height, width) are bytes. `labels` are the `classes`, but for planted noise."""

    pixels: NDArray[np.uint8]
    classes: NDArray[np.int64]
    labels: NDArray[np.int64]
    outputs: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, pixels=self.pixels[part], classes=self.classes[part], labels=self.labels[part])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    def with_noise(self, source: int, target: int, rate: float, seed: list[int]) -> Self:
        """Each image of class `source` is labelled `target` with this probability."""
        if max(source, target) >= self.outputs:
            raise ValueError(f"noise names class {max(source, target)}, but the classes are 0 to {self.outputs - 1}")
        flipped = (self.classes == source) & (np.random.default_rng(seed).random(len(self)) < rate)
        return replace(self, labels=np.where(flipped, target, self.labels))

    def batch(self, size: int, seed: int, step: int) -> Batch:
        return self.at(np.random.default_rng([seed, step]).integers(len(self), size=size))

    def spaced(self, count: int) -> NDArray[np.int64]:
        """The indices of `spread`."""
        return np.arange(count := min(count, len(self))) * len(self) // count

    def spread(self, count: int) -> Batch:
        return self.at(self.spaced(count))

    def at(self, indices: NDArray[np.int64]) -> Batch:
        """Pixels are scaled to lie between −1 and 1."""
        return Batch(torch.from_numpy(self.pixels[indices]) / 127.5 - 1, torch.from_numpy(self.labels[indices]))
