"""Telling when a trial has run out of memory."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

import psutil


def offer_to_kernel() -> None:
    """Make this process, and not its worker, the one that is killed when memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def kernel_kills() -> int:
    """How many processes the kernel has killed for memory on this machine, at a job's limit too."""
    found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def exceeds(pids: Iterable[int], megabytes: int) -> bool:
    """Whether these processes and their descendants hold more. Mapped files are free; shared pages count once."""
    limit = megabytes * 2**20
    try:
        processes = [each for top in map(psutil.Process, pids) for each in (top, *top.children(recursive=True))]
        # The first measure is cheap, but counts the pages that forks share again for each of them.
        if sum((usage := each.memory_info()).rss - usage.shared for each in processes) <= limit:
            return False
        return sum(min((full := each.memory_full_info()).pss, full.rss - full.shared) for each in processes) > limit
    except psutil.Error:  # One has just ended: the next look will tell.
        return False
