"""The ready-made sweep files. One may have a module of the same name, with its job."""

from pathlib import Path

from sweeplab.sweep.errors import BadInput, suggestion

FOLDER = Path(__file__).parent


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def write(name: str, file: Path) -> list[Path]:
    """Copy a study, and never over a file that is there. Returns what was written."""
    if name not in names():
        raise BadInput(f"there is no study {name!r}. {suggestion(name, names())}")
    copies = {file: FOLDER / f"{name}.toml"} | {file.parent / path.name: path for path in FOLDER.glob(f"{name}.py")}
    if taken := next((target for target in copies if target.exists()), None):
        raise BadInput(f"{taken} is there already. Move it, or give --out a file in another folder.")
    file.parent.mkdir(parents=True, exist_ok=True)
    for target, source in copies.items():
        target.write_bytes(source.read_bytes())
    return list(copies)
