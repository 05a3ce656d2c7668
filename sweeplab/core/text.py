"""Text as a stream of bytes, cut into windows for next-token prediction."""

from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Corpus:
    """Windows of `sequence` + 1 tokens: a model reads all but the last, and predicts all but the first."""

    def __init__(self, tokens: NDArray[np.uint8], sequence: int) -> None:
        if len(tokens) <= sequence:
            raise ValueError(f"a text of {len(tokens)} bytes is too short for sequences of {sequence}")
        self.tokens, self.sequence = tokens, sequence

    @classmethod
    def open(cls, path: Path, sequence: int) -> Self:
        """Map the file into memory, so that trials on one node share it."""
        return cls(np.memmap(path, dtype=np.uint8, mode="r"), sequence)

    def split(self, held_out: int) -> tuple["Corpus", "Corpus"]:
        """The text without its last `held_out` tokens, and those tokens."""
        return Corpus(self.tokens[:-held_out], self.sequence), Corpus(self.tokens[-held_out:], self.sequence)

    def batch(self, size: int, seed: int, step: int) -> Tensor:
        """Random windows that depend on seed and step alone, so that a resumed run needs no reader state."""
        starts = np.random.default_rng([seed, step]).integers(len(self.tokens) - self.sequence, size=size)
        return self._windows(starts)

    def spread(self, tokens: int) -> Tensor:
        """Evenly spaced windows that predict about `tokens` tokens, or the whole text if it is shorter."""
        count = max(1, min(tokens, len(self.tokens) - 1) // self.sequence)
        return self._windows(np.linspace(0, len(self.tokens) - self.sequence - 1, count, dtype=np.int64))

    def _windows(self, starts: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(self.tokens[starts[:, None] + np.arange(self.sequence + 1)].astype(np.int64))
