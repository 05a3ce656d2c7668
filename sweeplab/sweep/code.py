"""The copy of sweeplab and of the user's code that a submission's workers import."""

import ast
import hashlib
import importlib.util
import os
import secrets
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.folder import MARKER, Folder
from sweeplab.sweep.job import BUILT_IN, job_module
from sweeplab.sweep.publish import sync, sync_tree

USER = "user"  # The subfolder for the user's code. It joins the import path only where their job runs.
MAX_FILES = 10_000
MAX_DATA_BYTES = 2**20  # A larger file in a package is taken for a data set, not for part of the code.
_NOT_CODE = {MARKER, "pyvenv.cfg", "conda-meta"}


def _files(top: Path) -> Iterator[Path]:
    """A module's file, or a package's modules and small data files."""
    if top.is_file():
        yield top
    for directory, children, names in os.walk(top, followlinks=True):
        if _NOT_CODE & {*children, *names}:
            children.clear()
            continue
        children[:] = [child for child in children if child[0] != "." and child != "__pycache__"]
        in_package = "__init__.py" in names or (top / "__init__.py").exists()
        for path in (Path(directory, name) for name in names if name[0] != "."):
            is_code = path.suffix in (".py", ".so")
            if path.is_file() and (is_code or (in_package and path.stat().st_size <= MAX_DATA_BYTES)):
                yield path


def _imported_names(path: Path) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # A broken script that merely lies beside the job.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _source_checkout(name: str) -> Path | None:
    """Where a job's package is, if it is imported from a working copy and so can change under a sweep."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None or name == "sweeplab":
        return None
    path = Path(spec.origin)
    if {"site-packages", "dist-packages"} & {*path.parts} or path.is_relative_to(sysconfig.get_path("stdlib")):
        return None
    return path.parent if spec.submodule_search_locations else path


def _user_files(jobs: Iterable[str], directory: Path) -> dict[str, Path]:
    """The modules and packages beside the sweep file, and any plain folder there that they import."""
    names = {job_module(job).partition(".")[0] for job in jobs if job not in BUILT_IN}
    if not names:
        return {}
    beside = {path.name.partition(".")[0]: path for path in directory.glob("[!.]*/")}
    modules = [path for pattern in ("[!.]*.py", "[!.]*.so") for path in directory.glob(pattern)]
    packages = [path for name, path in beside.items() if name in names or (path / "__init__.py").is_file()]
    elsewhere = [_source_checkout(name) for name in names - beside.keys() - {path.stem for path in modules}]
    waiting, seen = [*modules, *packages, *filter(None, elsewhere)], {directory / "sweeplab"}
    files: dict[str, Path] = {}
    while waiting:
        if (top := waiting.pop()) in seen:
            continue
        seen.add(top)
        for path in _files(top):
            files[f"{USER}/{path.relative_to(top.parent)}"] = path
            if len(files) > MAX_FILES:
                remedy = "Move data out of packages, or the sweep file into a folder of its own"
                raise BadInput(f"{top}: more than {MAX_FILES:,} files would be copied as code. {remedy}.")
            if path.suffix == ".py":
                imported = set(_imported_names(path)) - sys.stdlib_module_names
                waiting += [beside[name] for name in imported & beside.keys()]
    return files


class Code:
    """Today's code, read once, so that what is stored is what was hashed."""

    def __init__(self, jobs: Iterable[str], directory: Path) -> None:
        package = Path(__file__).parents[1]
        paths = {str(path.relative_to(package.parent)): path for path in _files(package)}
        paths |= _user_files(jobs, directory)
        self._contents = {name: paths[name].read_bytes() for name in sorted(paths)}
        digest = hashlib.sha256()
        for name, content in self._contents.items():
            digest.update(os.fsencode(f"{name}\0{len(content)}\0") + content)
        self.name = "c" + digest.hexdigest()[:11]  # The letter keeps it text in a spreadsheet.

    def store(self, folder: Folder) -> None:
        target = folder.code / self.name
        if target.exists():
            return
        draft = folder.code / f".draft-{secrets.token_hex(8)}"
        try:
            for name, content in self._contents.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
            sync_tree(draft)
            draft.rename(target)
            sync(folder.code)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not target.exists():  # Otherwise a second submitter has just stored the same code.
                raise
