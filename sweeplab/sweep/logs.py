"""What trials print. A process's trials share one log, in which a header starts each one's output."""

import mmap
from collections.abc import Container, Iterator
from pathlib import Path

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


def worker_log(folder: Folder, submission: int, stage: str, worker: int | str) -> Path:
    """A worker's own log, which is where SLURM's messages go too."""
    return folder.of_submission(submission) / "workers" / stage / f"{worker}.out"


def worker_output(folder: Folder, submission: int, stage: str) -> Iterator[tuple[Path, str]]:
    for path in sorted(worker_log(folder, submission, stage, 0).parent.glob("*.out")):
        yield path, path.read_text(errors="replace").strip()


def last_words(folder: Folder, submission: int, stage: str, but: Container[int]) -> Iterator[str]:
    """For each worker that has logged anything, the line most likely to say why it ended."""
    for path, text in worker_output(folder, submission, stage):
        if text and int(path.stem) not in but:
            lines = text.splitlines()  # Those of srun only say that something else has ended.
            yield next((line for line in reversed(lines) if not line.startswith("srun: ")), lines[-1])
