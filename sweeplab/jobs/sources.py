"""Where data, models and tokenizers come from: files, or the Hugging Face hub by way of its cache. No torch."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sweeplab.jobs.groups import Data, Model
from sweeplab.sweep.inputs import locate
from sweeplab.sweep.job import Setting

HELD_OUT_SHARE = 10  # Without `data.valid`, the last tenth of `data.train` is kept for validation.
# The repository, and its files for training and for validation.
DATA_SETS = {
    "wikitext-2": ("Salesforce/wikitext", "wikitext-2-raw-v1/train", "wikitext-2-raw-v1/validation"),
    "cifar-10": ("uoft-cs/cifar10", "plain_text/train", "plain_text/test"),
}
_TOKENIZER_FILES = ("*.json", "*.txt", "*.model")


def data_set(name: str, *, download: bool = False) -> list[Path]:
    """The files of a named data set. For any other name there are none."""
    if name not in DATA_SETS:
        return []
    from huggingface_hub import hf_hub_download

    repository, *splits = DATA_SETS[name]
    files = (f"{split}-00000-of-00001.parquet" for split in splits)
    return [Path(hf_hub_download(repository, f, repo_type="dataset", local_files_only=not download)) for f in files]


def repository(name: str, *, weights: bool, download: bool = False) -> Path:
    """The folder of a model or a tokenizer: this very one, or else the hub's of that name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    wanted = [*_TOKENIZER_FILES, *["*.safetensors"] * weights]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*", local_files_only=not download))


FETCH: dict[str, Callable[[str], object]] = {
    "data.train": functools.partial(data_set, download=True),
    "data.tokenizer": functools.partial(repository, weights=False, download=True),
    **dict.fromkeys(["model.pretrained", "pretrained"], functools.partial(repository, weights=True, download=True)),
}


class Layout(NamedTuple):
    column: str | None  # None for a plain text file.
    is_text: bool


@functools.lru_cache(maxsize=64)
def _layout(path: Path, column: str | None, modified: int) -> Layout:
    if path.suffix.lower() != ".parquet":
        return Layout(None, is_text=True)
    try:
        schema = pq.read_schema(path)
    except pa.ArrowException:
        raise ValueError(f"{path} is not a Parquet file. Save it again as one") from None
    candidates = [column] if column else ["text", "img", "image"]
    if (column := next((name for name in candidates if name in schema.names), None)) is None:
        raise ValueError(f"{path} has no column {' or '.join(candidates)}. Set data.column to one of {schema.names}")
    kind = str(schema.field(column).type)
    if kind in ("string", "large_string", "string_view"):
        return Layout(column, is_text=True)
    if "binary" not in kind or "label" not in schema.names or not pa.types.is_integer(schema.field("label").type):
        raise ValueError(f"{path}: {column} is {kind}. Give text, or encoded images beside an integer column `label`")
    return Layout(column, is_text=False)


def layout(path: Path, column: str | None) -> Layout:
    return _layout(path, column, path.stat().st_mtime_ns)


def check_data(data: Data, directory: Path, *, needs_text: bool) -> None:
    """Raises ValueError for data that cannot be used."""
    kinds = {data.train == "wikitext-2"} if isinstance(data.train, str) else set()
    shortest = (data.sequence + 1) * (1 if data.valid else HELD_OUT_SHARE)
    for key, written in (("train", data.train), ("valid", data.valid)):
        if isinstance(written, Path):
            path = locate(written, directory)
            if not path.is_file() or path.stat().st_size < (shortest if path.suffix.lower() != ".parquet" else 1):
                raise ValueError(f"data.{key}: {path} is not a file of at least {shortest} bytes. Give one that is")
            kinds.add(layout(path, data.column).is_text)
    if len(kinds) > 1:
        raise ValueError("data.valid: one of train and valid is text, and the other images. Give two of a kind")
    if kinds == {True} and data.noise.rate:
        raise ValueError("data.noise: labels can be changed for images only. Remove it")
    if kinds == {False} and (needs_text or data.tokenizer):
        raise ValueError("data.train: a language model or a tokenizer needs text, and these are images. Remove it")


def check_subject(pretrained: str | None, data: Data | None, setting: Setting, *, needs_text: bool) -> None:
    """For a job that works on a model: the parent trial's, with its data, or a pretrained one."""
    if pretrained:
        check_data(data or Data(), setting.directory, needs_text=needs_text)
    elif setting.parent_job != "train":
        raise ValueError('there is no model to work on. Set `pretrained`, or `after` to a stage whose job is "train"')
    elif data:
        raise ValueError("data: a trained model is measured on its own data. Remove this")


def parent_width(layers: Iterable[int], setting: Setting) -> int | None:
    """M, where the parent's model is one of ours. Raises ValueError if it lacks one of these FFNs."""
    if setting.parent_job != "train" or not (model := Model.model_validate(setting.parent_params["model"])).is_built_in:
        return None
    if not all(-model.layers <= layer < model.layers for layer in layers):
        raise ValueError(f"layer: the model's layers are 0 to {model.layers - 1}. Choose among them")
    return model.width * model.expansion // (2 if model.kind == "gmlp" and model.split_gate else 1)
