"""What a training trial leaves for later stages: its weights, and samples of its text."""

from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from sweeplab.core.transformer import Transformer
from sweeplab.jobs.train import Model

WEIGHTS, SAMPLES = "model.safetensors", "samples.safetensors"
SAMPLE_TOKENS = 16_384


def build(model: Model, sequence: int) -> Transformer:
    return Transformer(**model.model_dump(), sequence=sequence)


def store(artifacts: Path, weights: dict[str, Tensor], calibration: Tensor, held_out: Tensor) -> None:
    """The samples are windows of tokens, from the training text and from the validation text."""
    (artifacts / WEIGHTS).write_bytes(save(weights))
    (artifacts / SAMPLES).write_bytes(save({"calibration": calibration.byte(), "held_out": held_out.byte()}))


def restore(artifacts: Path, model: Model) -> tuple[Transformer, Tensor, Tensor]:
    """The trained model, and its calibration and held-out inputs, each (sequences, positions)."""
    samples = {name: windows[:, :-1].long() for name, windows in load_file(artifacts / SAMPLES).items()}
    transformer = build(model, samples["calibration"].shape[1])
    transformer.load_state_dict(load_file(artifacts / WEIGHTS))
    return transformer.eval(), samples["calibration"], samples["held_out"]
