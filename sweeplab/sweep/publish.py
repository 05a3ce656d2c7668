"""The one way in which a file enters a sweep folder: whole, durable, and only if it is not there yet."""

import contextlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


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
    finally:
        draft.unlink(missing_ok=True)


def publish(path: Path, data: bytes | str, *, mode: int = 0o666) -> bool:
    """Publish a file. False if somebody else did first."""
    content = data.encode() if isinstance(data, str) else data
    return publish_first(path.parent, [path.name], content, mode=mode) is not None


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return bytes(sink.getvalue())


class Damaged(OSError):
    """A published file that cannot be read."""


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise Damaged(f"{path} is missing or damaged ({str(error).strip()})") from None
