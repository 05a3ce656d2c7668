"""What the figures share: their style, panels and files."""

import io
import math
import warnings
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

MOST_PANELS = 18
# Users' labels are text, not TeX. Text stays text in an SVG too, where a browser draws any script.
_STYLE: Any = {
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "sweeplab",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


class Plot(NamedTuple):
    name: str
    figure: Figure
    caption: str


def style() -> Any:
    """A context in which to draw and save."""
    return matplotlib.rc_context(_STYLE)


def shortened(label: str, length: int = 50) -> str:
    return label if len(label) <= length else label[: length - 1] + "…"


def panels(count: int, **options: Any) -> tuple[Figure, list[Axes]]:
    columns = min(3, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(5, 3.3 * columns), 0.5 + 2.5 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def logarithmic(axes: Axes, which: str) -> None:
    """With plain numbers, since the usual labels are TeX."""
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter("{x:g}")
        low, high = axis.get_view_interval()
        axis.set_minor_formatter(NullFormatter())
        if high < 100 * low:  # Powers of ten alone would leave it with one number, or none.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(5))


def as_file(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if layout := figure.get_layout_engine():  # Settled once, here. Left to savefig, it would draw all twice.
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(
            file,
            format=kind,
            dpi=100 if kind == "svg" else 200,
            metadata={"Date" if kind == "svg" else "CreationDate": None},
        )
    return file.getvalue()
