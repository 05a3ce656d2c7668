"""A process that runs from a submission's copy of the code, and is told to stop when the command ends."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from sweeplab.sweep.folder import Folder
from sweeplab.sweep.logs import worker_log
from sweeplab.sweep.publish import publish
from sweeplab.sweep.submission import Process, Submission


def _record(folder: Folder, number: int, name: str) -> Path:
    return worker_log(folder, number, name, 0).with_suffix(".json")


def run(folder: Folder, submission: Submission, name: str, module: str, tick: Callable[[], object]) -> None:
    """Run the module until it ends, with the folder, the submission's number and `name` as its arguments."""
    record = _record(folder, submission.number, name)
    record.parent.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(folder.code / submission.code), os.environ.get("PYTHONPATH")]))
    with record.with_suffix(".out").open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", module, str(folder.root), str(submission.number), name],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"},
            start_new_session=True,  # Ctrl-C reaches only us, and we pass it on.
        )
    assert process.stdin is not None
    exited = threading.Thread(target=process.wait, daemon=True)
    try:
        publish(record, Process.of(process.pid).model_dump_json())
        exited.start()
        while process.returncode is None:
            tick()
            exited.join(0.25)
        if process.returncode < 0:
            folder.add_note(submission.number, f"The worker of {name} was killed by signal {-process.returncode}.")
    finally:
        try:
            process.stdin.close()
            process.wait()
        finally:  # A second Ctrl-C does not wait for checkpoints.
            process.kill()


def is_alive(folder: Folder, number: int, name: str) -> bool:
    record = _record(folder, number, name)
    return record.exists() and bool(Process.model_validate_json(record.read_bytes()).alive())
