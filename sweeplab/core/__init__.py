"""The methods, as a plain torch and NumPy library that knows nothing of sweeps."""

from sweeplab.core.moment_window import MomentWindow
from sweeplab.core.sketch.fit import Sketch, fit_sketch

__all__ = ["MomentWindow", "Sketch", "fit_sketch"]
