"""Folders that a sweep's trials share, such as prepared data. The first trial to need one builds it."""

import contextlib
import itertools
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sweeplab.sweep.publish import sync_tree

STALLED_SECONDS = 20
_PULSE = ".pulse"


@contextlib.contextmanager
def _beating(draft: Path) -> Iterator[None]:
    """Keep a file growing, as a sign of life that needs no common clock."""
    over = threading.Event()

    def beat() -> None:
        while not over.wait(1):
            with contextlib.suppress(OSError), (draft / _PULSE).open("ab") as pulse:
                pulse.write(b".")

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _beats(draft: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return len((draft / _PULSE).read_bytes())
    return 0


def _wait_while_it_lives(draft: Path) -> None:
    beats, deadline = None, 0.0
    while draft.exists():
        if beats != (beats := _beats(draft)):
            deadline = time.monotonic() + STALLED_SECONDS
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Others wait for the builder. If it seems to have died, one of them builds too, and the first to finish wins."""
    for number in itertools.count():
        if target.exists():
            break
        draft = target.with_name(f".draft-{target.name}-{number}")
        try:
            draft.mkdir(parents=True)
        except FileExistsError:
            _wait_while_it_lives(draft)
            continue
        try:
            if not target.exists():
                with _beating(draft):
                    build(draft)
                sync_tree(draft)
                draft.rename(target)
        except OSError:
            if not target.exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return target
