"""Where and how a submission runs: the options that are given, over those that were given last time."""

import os
from pathlib import Path

from sweeplab.cluster.slurm.site import Site
from sweeplab.sweep.errors import BadInput, suggestion
from sweeplab.sweep.settings import read_settings
from sweeplab.sweep.submission import BACKENDS, Options

PRIVATE = "local"  # Ray's own word for a new cluster on this machine.


def choose(
    last: Options,
    on: str | None,
    site: str | os.PathLike[str] | None,
    address: str | None,
    workers: int | None,
    wait: bool | None,
) -> Options:
    on = on or last.on
    if on not in BACKENDS:
        raise BadInput(f"--on: there is no backend {on!r}. {suggestion(on, BACKENDS)}")
    if on == "local" and site is not None:
        raise BadInput("--site describes a cluster, but this would run here. Add --on slurm, or leave --site out.")
    if address is not None and on != "ray":
        raise BadInput("--address names a Ray cluster. Add --on ray, or leave --address out.")
    if address is not None and site is not None:
        raise BadInput("--address uses a Ray cluster that is running, and --site starts one. Give one of the two.")
    if workers is not None and workers < 1:
        raise BadInput(f"--workers is {workers}. Give at least 1.")
    site_file, settings = last.site_file if site is None else Path(site).absolute(), last.site
    if site_file and (site is not None or site_file.is_file()):
        settings = read_settings(site_file, Site).model_dump(exclude_unset=True)
    options = Options(on=on, site_file=site_file, site=settings, wait=last.wait if wait is None else wait)
    if on == last.on and site is None and address is None:
        options.address, options.in_allocation = last.address, last.in_allocation
    else:
        options.address, options.in_allocation = None if address == PRIVATE else address, on == "ray" and bool(site)
    options.workers = workers or (last.workers if options.backend == last.backend else None)
    return options
