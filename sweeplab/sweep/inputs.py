"""Input files: the parameters annotated as `Path`. Their contents, not their names, identify a trial."""

import hashlib
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from sweeplab.sweep.errors import BadInput


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def locate(written: str | Path, directory: Path) -> Path:
    """Where a path from the sweep file in `directory` points."""
    return directory / Path(written).expanduser()


class Input(BaseModel, defer_build=True):
    """A file as it was at submission. A folder has no checksum."""

    sha256: str | None
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            stat = path.stat()
            sha256 = checksum(path) if path.is_file() else None
        except OSError as error:
            remedy = "Correct the path, which is relative to the sweep file; or if it is an output, make it a str"
            raise BadInput(f"{path}: {error.strerror}. {remedy}.") from None
        return cls(sha256=sha256, size=stat.st_size, modified_ns=stat.st_mtime_ns)

    def verify(self, path: Path) -> None:
        """Refuse a file that has changed, since its result would be stored under the old contents' id."""
        stat = path.stat() if path.exists() else None
        if stat and (stat.st_size, stat.st_mtime_ns) == (self.size, self.modified_ns):
            return
        if not stat or (now := self.of(path)).sha256 != self.sha256:
            remedy = "Put it back, or submit the sweep file again to run new trials on the new contents"
            raise BadInput(f"{path} is missing or has changed since it was submitted. {remedy}.")
        self.modified_ns = now.modified_ns  # Only touched: do not read it again for the next trial.
