"""Checking a cluster: first by asking, then with a tiny sweep that is killed and resumed."""

import getpass
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sweeplab.api import Sweep, submit
from sweeplab.cluster.backend import NoAnswer
from sweeplab.cluster.slurm import arrays, scheduler
from sweeplab.cluster.slurm.site import Site
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.publish import publish
from sweeplab.sweep.settings import as_duration, as_memory, read_settings

SWEEP = """
name = "doctor"
[stages.probe]
job = "sweeplab.jobs.probe:probe"
params.gpus = {any_gpus}
resources = {{ nodes = {nodes}, gpus = {gpus}, ranks = {ranks}, time = "5m" }}
"""


class Finding(NamedTuple):
    verdict: str  # "ok", "note" or "PROBLEM".
    subject: str
    text: str


def _limits(limits: scheduler.Limits) -> Finding:
    if not limits.nodes:
        return Finding("PROBLEM", "limits", "the partition has no nodes. Name one that `sinfo` lists in the site file")
    time = as_duration(60 * limits.minutes) if limits.minutes else "no limit"
    nodes = f"{limits.nodes} nodes of up to {as_memory(limits.megabytes or 0)}"
    return Finding("ok", "limits", f"{nodes}; time per job: {time}; arrays of up to {limits.array}")


def _accounting() -> Finding:
    if "slurmdbd" not in scheduler.configuration()["AccountingStorageType"]:
        return Finding("ok", "accounting", "off, and sweeplab does not need it")
    query = ["show", "associations", f"users={getpass.getuser()}", "format=Account,MaxSubmit"]
    try:
        rows = [line.split("|") for line in scheduler.run("sacctmgr", "--noheader", "--parsable2", *query).splitlines()]
    except NoAnswer as error:
        return Finding("note", "accounting", f"on, but {error}")
    accounts = (account + f" (at most {most} submitted jobs)" * bool(most) for account, most in rows)
    return Finding("ok", "accounting", f"on; your accounts: {', '.join(dict.fromkeys(accounts)) or 'none'}")


def _links(scratch: Path) -> Finding:
    try:
        publish(scratch / "link", b"")
    except OSError as error:
        return Finding("PROBLEM", "links", f"{error.strerror}. Keep sweeps on a file system that has hard links")
    return Finding("ok", "links", f"{scratch.parent} has hard links")


def _drill(file: Path, site: Path | None) -> Iterator[Finding]:
    sweep = Sweep(Folder(file.parent / "sweep"), quiet=True)
    try:
        first = submit(file, sweep.path, on="slurm", site=site, wait=True, quiet=True).status()
        if not first.failed:
            remedy = "Compute nodes must see this folder and this Python, and get through the site's set-up lines"
            yield Finding("PROBLEM", "shared folder", " ".join(["no job reported back.", *first.notes, remedy]))
            return
        yield Finding("ok", "shared folder", "a job read and wrote it")
        if "SIGKILL" not in first.failures[0].error or not sweep.resume().status().finished:
            now = sweep.status()
            yield Finding(
                "PROBLEM", "kill and resume", " ".join([*(cause.error for cause in now.failures), *now.notes])
            )
            return
    except BadInput as error:
        yield Finding("PROBLEM", "submitting", str(error).removeprefix(f"{file}: stages.probe: "))
        return
    finally:
        if sweep.folder.submissions():
            sweep.cancel()
    for subject, good, text in dict.fromkeys(sweep.results()["subject", "good", "text"].rows()):
        yield Finding("ok" if good else "PROBLEM", subject, text)
    yield Finding("ok", "kill and resume", "a killed trial went on from its checkpoint")


def _findings(scratch: Path, site: Path | None, settings: Site, gpus: int) -> Iterator[Finding]:
    limits = scheduler.limits(settings.partition)
    asked = [_limits(limits), _accounting(), _links(scratch)]
    yield from asked
    if any(finding.verdict == "PROBLEM" for finding in asked):
        return
    if not gpus:
        offer = f"the partition has {', '.join(limits.gpus)}. Add --gpus 1" if limits.gpus else "the partition has none"
        yield Finding("note", "GPUs", f"not tried: {offer}")
    nodes = min(2, limits.nodes)
    file = scratch / "doctor.toml"
    file.write_text(SWEEP.format(any_gpus=str(gpus > 0).lower(), nodes=nodes, gpus=gpus, ranks=gpus or 2 // nodes))
    yield Finding("note", "drill", f"a job on {nodes} of the nodes will wait in the queue twice. Ctrl-C cancels it")
    yield from _drill(file, site)


def examine(site: Path | None, directory: Path, gpus: int | None) -> Iterator[Finding]:
    """Works in a new folder in `directory`, which is kept only if it has the logs of a problem."""
    settings = read_settings(site, Site) if site else Site()
    arrays.check_available()
    if gpus is None:
        gpus = int(bool(settings.model_fields_set & {"gpu_type", "gpu_flag", "gpus_per_job"}))
    scratch, problem = Path(tempfile.mkdtemp(prefix="sweeplab-doctor-", dir=directory)).resolve(), False
    try:
        for finding in _findings(scratch, site, settings, gpus):
            problem |= finding.verdict == "PROBLEM"
            yield finding
    finally:
        if not (kept := problem and (scratch / "sweep").exists()):
            shutil.rmtree(scratch)
    if kept:
        yield Finding("note", "logs", f"sweeplab logs {Folder(scratch / 'sweep').argument}")
