"""What a training trial leaves for later stages, and how they get that model back, or a pretrained one."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from sweeplab.core.compression.blocks import assign
from sweeplab.core.data.samples import Corpus, Images
from sweeplab.jobs.groups import Data, Model
from sweeplab.jobs.loading import Splits, build_model, load_data
from sweeplab.sweep.context import Context

WEIGHTS = "model.safetensors"
CALIBRATION_TOKENS, CALIBRATION_IMAGES = 16_384, 512
BATCH_TOKENS, BATCH_IMAGES = 1024, 16


def _fingerprint(splits: Splits) -> dict[str, str]:
    samples = (each.batch(16, 0, 0).inputs.contiguous().numpy() for each in splits)
    return {"data": " ".join(f"{zlib.crc32(each.tobytes()):08x}" for each in samples)}


def store(artifacts: Path, weights: dict[str, Tensor], splits: Splits) -> None:
    (artifacts / WEIGHTS).write_bytes(save(weights, _fingerprint(splits)))


class Subject(NamedTuple):
    """A model to be sketched or compressed."""

    model: nn.Module
    splits: Splits
    data: Data


def subject(context: Context, pretrained: str | None, data: Data | None, *, causal: bool = True) -> Subject:
    """The pretrained model with this data; or else the one that the parent trial trained, with its own."""
    if pretrained:
        model, data = Model(pretrained=pretrained), data or Data()
        splits = load_data(context, data, model, 0)
        return Subject(build_model(model, splits.train, 0, causal=causal).eval(), splits, data)
    assert context.parent_artifacts is not None
    params, file = context.parent_params, context.parent_artifacts / WEIGHTS
    model, data = Model.model_validate(params["model"]), Data.model_validate_json(json.dumps(params["data"]))
    splits = load_data(context, data, model, params["seed"])
    with safe_open(file, "pt") as stored:
        if stored.metadata() != _fingerprint(splits):
            raise ValueError(
                f"{data.train} or its validation data has changed since the model was trained. Put it back"
            )
    network = build_model(model, splits.train, params["seed"])
    assign(network, load_file(file))
    return Subject(network.eval(), splits, data)


def input_batches(samples: Corpus | Images, size: int | None, device: object) -> Iterator[Tensor]:
    """So many tokens or images, evenly spread, and made a batch at a time."""
    if isinstance(samples, Corpus):
        places, step = samples.spaced(size or CALIBRATION_TOKENS), max(1, BATCH_TOKENS // samples.sequence)
    else:
        places, step = samples.spaced(size or CALIBRATION_IMAGES), BATCH_IMAGES
    for start in range(0, len(places), step):
        yield samples.at(places[start : start + step]).inputs.to(str(device))
