"""The one way in which a file enters a sweep folder: whole, durable, and only if it is not there yet."""

import contextlib
import os
import secrets
import zlib
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

# Parquet's own checksums leave out the footer, so the footer holds one of the whole file: 8 digits after this.
_SEAL = "crc32:"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(root: Path) -> None:
    """Make durable what a job has written, while its other ranks may still be renaming their files."""
    for path in [*root.rglob("*"), root, root.parent]:
        if path.is_file() or path.is_dir():
            with contextlib.suppress(FileNotFoundError):
                sync(path)


def publish_first(directory: Path, names: Iterable[str], data: bytes, *, mode: int = 0o666) -> str | None:
    """Publish `data` under the first of the names that is free, and return that name.

    A hard link is the one exclusive, atomic operation that NFS and Lustre both keep to.
    """
    directory.mkdir(parents=True, exist_ok=True)
    draft = directory / f".draft-{secrets.token_hex(8)}"
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for name in names:
            try:
                os.link(draft, directory / name)
            except FileExistsError:
                # NFS repeats a call whose reply was lost, and the repeat finds our own link.
                if not draft.samefile(directory / name):
                    continue
            sync(directory)
            return name
        return None
    except OSError as error:
        error.filename = error.filename or str(directory)  # A failed write does not say where.
        raise
    finally:
        draft.unlink(missing_ok=True)


def publish(path: Path, data: bytes | str, *, mode: int = 0o666) -> bool:
    """Publish a file. False if somebody else did first."""
    content = data.encode() if isinstance(data, str) else data
    return publish_first(path.parent, [path.name], content, mode=mode) is not None


def _seal(data: bytes | bytearray) -> tuple[slice, bytes]:
    """Where a Parquet file's checksum stands, and what it should be."""
    start, view = data.rfind(_SEAL.encode()) + len(_SEAL), memoryview(data)
    return slice(start, start + 8), b"%08x" % zlib.crc32(view[start + 8 :], zlib.crc32(view[:start]))


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="zstd") as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"sweeplab.checksum": _SEAL + 8 * "0"})
    data = bytearray(sink.getvalue())
    place, checksum = _seal(data)
    data[place] = checksum
    return bytes(data)


class Damaged(OSError):
    """A published file that has gone or changed. One that merely cannot be read now is an ordinary OSError."""


def open_parquet(path: Path) -> pq.ParquetFile:
    """A published table, every byte of which has been checked."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    place, checksum = _seal(data)
    if data[place] != checksum:
        raise Damaged(f"{path} is damaged")
    return pq.ParquetFile(pa.BufferReader(data))


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    return open_parquet(path).read(columns, use_threads=False)
