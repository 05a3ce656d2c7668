"""What trials print. A process's trials share one log, in which a header starts each one's output."""

import mmap
from collections.abc import Iterator

from sweeplab.sweep.folder import Folder, listed

_MARK = b"\x1e"  # The record separator, which programs do not print.


def header(trial: str, attempt: str, rank: int) -> bytes:
    return _MARK + f"trial {trial}, attempt {attempt}, rank {rank}\n".encode()


def trial_output(folder: Folder, trial: str) -> Iterator[tuple[str, str]]:
    """The heading and the output of each rank in each attempt at a trial, oldest submission first."""
    wanted = _MARK + f"trial {trial},".encode()
    for path in (folder.logs / name for name in listed(folder.logs, ".log")):
        if not path.stat().st_size:
            continue
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
            start = log.find(wanted)
            while start >= 0:
                stop = log.find(_MARK, start + 1)
                section = log[start + 1 : stop if stop >= 0 else None].decode(errors="replace")
                heading, _, output = section.partition("\n")
                yield heading, output
                start = log.find(wanted, start + 1)


def worker_output(folder: Folder, submission: int) -> Iterator[tuple[str, str]]:
    """The path and the text of each worker's own log, which is where SLURM's messages go too."""
    for path in sorted(folder.of_submission(submission).glob("workers/*.out")):
        yield str(path), path.read_text(errors="replace")
