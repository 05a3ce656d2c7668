"""Showing progress on standard error: bars in a terminal, and a line now and then anywhere else."""

import datetime
import time
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from sweeplab.sweep.status import STATES, Counts, count
from sweeplab.sweep.survey import Survey

SHORTEST_LINE_SECONDS = 5


class _Pace:
    """Estimates a stage's time left from its own speed since it was first seen at work."""

    def __init__(self) -> None:
        self._start: tuple[float, float] | None = None

    def describe(self, counts: Counts, partly_done: float) -> str:
        now, settled = time.monotonic(), counts.done + counts.failed + partly_done
        left = counts.running + counts.queued - partly_done
        if self._start is None and counts.running:
            self._start = now, settled
        parts = [f"{counts.done:,}/{counts.total:,} done"]
        parts += [f"{counts[state]:,} {state}" for state in STATES[1:] if counts[state]]
        if self._start and left and settled > self._start[1]:
            seconds = left * (now - self._start[0]) / (settled - self._start[1])
            parts.append(f"about {datetime.timedelta(seconds=round(seconds))} left")
        return ", ".join(parts)


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[text]}")
        self._live = self._console.is_terminal or self._console.is_jupyter
        self._bars = Progress(*columns, console=self._console, transient=True, disable=not self._live)
        self._stages: dict[str, tuple[TaskID, _Pace]] = {}
        self._started = self._printed = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._bars.live.stop()

    def say(self, message: str) -> None:
        self._console.print(message)

    def show(self, survey: Survey) -> None:
        now, lines = time.monotonic(), []
        for name in survey.stages:
            if name not in self._stages:
                self._stages[name] = self._bars.add_task(name, text=""), _Pace()
            (task, pace), counts = self._stages[name], count(survey, name)
            partly_done = sum(checkpoint.progress or 0 for checkpoint in survey.checkpoints(name))
            text = pace.describe(counts, partly_done)
            self._bars.update(task, total=counts.total, completed=counts.done + partly_done, text=text)
            lines.append(f"{name}: {text}")
        if not self._live and now - self._printed > max(SHORTEST_LINE_SECONDS, (now - self._started) / 10):
            self._printed = now
            self.say(" | ".join(lines))
