"""Imported by the fork server, the warm process from which every rank is forked."""

import gc
import importlib
import os
import sys
import traceback

from sweeplab.cluster.signals import ignore_stop_signals

ignore_stop_signals()
importlib.import_module("sweeplab.cluster.rank")
if module := os.environ.pop("SWEEPLAB_PRELOAD", ""):
    sys.path.insert(0, os.environ["SWEEPLAB_USER_CODE"])
    try:
        importlib.import_module(module)
    except Exception:  # The trials meet the same error, and report it as theirs.
        traceback.print_exc()
    del sys.path[0]
    importlib.import_module("pyarrow").array([0])  # The first conversion imports pandas, where that is installed.
gc.freeze()  # Otherwise each fork's first collection would copy every page of these imports.
