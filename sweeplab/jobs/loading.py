"""From a job's parameters to its samples and its model."""

import dataclasses
import hashlib
import inspect
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from sweeplab.core.data.preparing import mapped, prepare_images, prepare_text
from sweeplab.core.data.samples import Corpus, Images
from sweeplab.core.evaluation import check_causal
from sweeplab.core.models.network import Architecture, Network
from sweeplab.core.models.pretrained import load_pretrained
from sweeplab.jobs import sources
from sweeplab.jobs.groups import Data, Model
from sweeplab.sweep.context import Context
from sweeplab.sweep.job import import_function


class Splits(NamedTuple):
    train: Corpus | Images
    valid: Corpus | Images


def cache_name(*sources: object) -> str:
    """For a shared folder that is made from these. A file counts as another once it has been written to."""
    stats = [
        (path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in sources if isinstance(path, Path)
    ]
    return hashlib.sha256(repr([sources, stats]).encode()).hexdigest()[:16]


def _text(context: Context, path: Path, column: str | None, tokenizer: str | None, sequence: int) -> Corpus:
    if column is None and tokenizer is None:
        return Corpus(np.asarray(np.memmap(path, np.uint8, mode="r")), sequence)
    source = sources.repository(tokenizer, weights=False).resolve() if tokenizer else None

    def prepare(folder: Path) -> None:
        loaded = None
        if source:
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(source)
        (folder / "vocabulary").write_text(str(len(loaded) if loaded else 256))
        prepare_text(folder, path, column, loaded)

    folder = context.shared(cache_name(path, column, str(source)), prepare)
    return Corpus(mapped(folder, "tokens"), sequence, int((folder / "vocabulary").read_text()))


def _samples(context: Context, path: Path, data: Data, model: Model) -> Corpus | Images:
    column, is_text = sources.layout(path, data.column)
    if is_text or column is None:
        return _text(context, path, column, data.tokenizer or model.pretrained, data.sequence)
    folder = context.shared(cache_name(path, column), lambda folder: prepare_images(folder, path, column))
    labels = mapped(folder, "labels")
    return Images(mapped(folder, "pixels"), labels, labels, int(labels.max()) + 1)


def load_data(context: Context, data: Data, model: Model, seed: int) -> Splits:
    files = sources.data_set(data.train) if isinstance(data.train, str) else [data.train]
    if data.valid:
        files[1:] = [data.valid]
    train, *others = (_samples(context, path.expanduser(), data, model) for path in files)
    held_out = max(1, len(train) // sources.HELD_OUT_SHARE)
    train, valid = (train, others[0]) if others else (train[:-held_out], train[-held_out:])
    train = train[: data.train_size]
    if isinstance(train, Images) and isinstance(valid, Images):
        # In both, since noise belongs to the distribution, and the question is whether it is found again.
        train, valid = (
            dataclasses.replace(images, outputs=max(train.outputs, valid.outputs, 2)).with_noise(
                **data.noise.model_dump(), seed=[seed, 0, index]
            )
            for index, images in enumerate([train, valid], start=1)
        )
    return Splits(train, valid)


def _own_model(model: Model, offered: dict[str, Any]) -> nn.Module:
    build = import_function(model.kind)
    asked = {name: offered[name] for name in inspect.signature(build).parameters if name in offered}
    if not isinstance(built := build(**asked | (model.options or {})), nn.Module):
        raise TypeError(f"{model.kind} returned a {type(built).__name__}, and not a torch.nn.Module")
    return built


def build_model(model: Model, samples: Corpus | Images, seed: int, *, causal: bool = True) -> nn.Module:
    """`causal` says that a model of text has to predict the next token."""
    torch.manual_seed(seed)
    design: dict[str, Any] = model.model_dump(exclude={"pretrained", "options"})
    if model.is_built_in:
        return Network(Architecture(**design), samples.shape, samples.outputs)
    if model.pretrained:
        built = load_pretrained(sources.repository(model.pretrained, weights=True), causal=causal)
    else:
        built = _own_model(model, design | {"shape": samples.shape, "outputs": samples.outputs})
    if causal and isinstance(samples, Corpus):
        check_causal(built, samples.batch(1, 0, 0).inputs)
    return built
