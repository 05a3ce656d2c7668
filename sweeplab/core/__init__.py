"""The methods, as a plain torch and NumPy library that knows nothing of sweeps."""

from sweeplab.core.compression.blocks import Block, find_blocks, load_compressed, save_compressed
from sweeplab.core.compression.compress import compress
from sweeplab.core.moment_window import MomentWindow
from sweeplab.core.sites import attach
from sweeplab.core.sketch.fit import Sketcher, fit_sketch
from sweeplab.core.sketch.sketch import Sketch, SketchLayer

__all__ = [
    "Block",
    "MomentWindow",
    "Sketch",
    "SketchLayer",
    "Sketcher",
    "attach",
    "compress",
    "find_blocks",
    "fit_sketch",
    "load_compressed",
    "save_compressed",
]
