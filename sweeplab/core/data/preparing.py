"""From text and Parquet files to flat arrays on disk, a piece at a time, so that size is no limit."""

import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

CHARACTERS_AT_ONCE = 2**16
ROWS_AT_ONCE = 1024
PIECES_AT_ONCE = 16  # A tokenizer gives each to a thread.


def _write(folder: Path, name: str, pieces: Iterable[NDArray[Any]]) -> None:
    layout = None
    with (folder / name).open("wb") as file:
        for piece in pieces:
            file.write(piece.tobytes())
            layout = {"dtype": piece.dtype.str, "shape": piece.shape[1:]}
    if layout is None:
        raise ValueError("the data set is empty")
    (folder / f"{name}.json").write_text(json.dumps(layout))


def mapped(folder: Path, name: str) -> NDArray[Any]:
    """A prepared array. Trials on one node share its pages."""
    layout = json.loads((folder / f"{name}.json").read_bytes())
    return np.asarray(np.memmap(folder / name, layout["dtype"], mode="r")).reshape(-1, *layout["shape"])


def _values(path: Path, column: str) -> Iterator[list[Any]]:
    for batch in pq.ParquetFile(path).iter_batches(ROWS_AT_ONCE, columns=[column]):
        yield batch[column].to_pylist()


def _texts(path: Path, column: str | None) -> Iterator[str]:
    """Pieces that end at line ends, where the lines are not too long. A row of a table ends its line."""
    if column is not None:
        for rows in _values(path, column):
            yield "".join(row if row.endswith("\n") else row + "\n" for row in rows if row is not None)
        return
    with path.open(encoding="utf-8-sig") as file:
        while text := file.read(CHARACTERS_AT_ONCE):
            yield text + file.readline(CHARACTERS_AT_ONCE)


def prepare_text(folder: Path, path: Path, column: str | None, tokenizer: Any | None) -> None:
    """Writes `tokens`, from a text file or a Parquet file's column. With no tokenizer they are UTF-8 bytes."""
    texts = _texts(path, column)

    def encoded() -> Iterator[NDArray[Any]]:
        assert tokenizer is not None
        while some := [text for _, text in zip(range(PIECES_AT_ONCE), texts, strict=False)]:
            for ids in tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]:
                yield np.array(ids, np.min_scalar_type(len(tokenizer)))

    _write(folder, "tokens", encoded() if tokenizer else (np.frombuffer(text.encode(), np.uint8) for text in texts))


def prepare_images(folder: Path, path: Path, column: str) -> None:
    """Writes `pixels` and `labels`, from a Parquet file of encoded images, as on the Hugging Face hub."""
    from PIL import Image

    def pixels() -> Iterator[NDArray[np.uint8]]:
        sizes: set[tuple[int, int]] = set()
        for cells in _values(path, column):
            images = [Image.open(io.BytesIO(cell["bytes"] if isinstance(cell, dict) else cell)) for cell in cells]
            if len(sizes := sizes | {image.size for image in images}) > 1:
                raise ValueError(f"{path}: images must all have one size, not {sorted(sizes)[:5]}")
            yield np.stack([np.asarray(image.convert("RGB")).transpose(2, 0, 1) for image in images])

    def labels() -> Iterator[NDArray[np.int64]]:
        for cells in _values(path, "label"):
            if None in cells or min(cells) < 0:
                raise ValueError(f"{path}: every image needs a label of 0 or more")
            yield np.array(cells, np.int64)

    _write(folder, "labels", labels())
    _write(folder, "pixels", pixels())
