"""Hugging Face models, made to take our batches."""

import json
from pathlib import Path

from torch import Tensor, nn
from torch.nn.functional import interpolate


def _take_our_images(model: nn.Module, settings: Path) -> None:
    """Resize and normalise as the model was trained, from pixels between −1 and 1."""
    found = json.loads(settings.read_bytes())
    size = found.get("crop_size") or found["size"]
    shape = (
        [size] * 2
        if isinstance(size, int)
        else [size.get(side, size.get("shortest_edge")) for side in ("height", "width")]
    )

    def convert(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        pixels = interpolate((inputs[0] + 1) / 2, shape, mode="bilinear")
        mean, deviation = (pixels.new_tensor(found[key])[:, None, None] for key in ("image_mean", "image_std"))
        return (pixels - mean) / deviation

    model.register_forward_pre_hook(convert)


def load_pretrained(folder: Path, *, causal: bool) -> nn.Module:
    """In float32. Unless it has to be a `causal` language model, it is of the class that it was saved from."""
    import transformers

    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    config = transformers.AutoConfig.from_pretrained(folder)
    saved = getattr(transformers, config.architectures[0]) if config.architectures else transformers.AutoModel
    kind = transformers.AutoModelForCausalLM if causal else saved
    model: nn.Module = kind.from_pretrained(folder, dtype="float32", use_safetensors=True)
    model.config.use_cache = False  # type: ignore[union-attr]
    if getattr(model, "main_input_name", None) == "pixel_values":
        _take_our_images(model, folder / "preprocessor_config.json")
    return model
