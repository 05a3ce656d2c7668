"""The environment in which Ray contacts nothing outside its cluster. Ray reads it when it is imported."""

import contextlib
import json
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

# For every process of ours that imports Ray, on the user's cluster too.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # Even a report that says "disabled" would be sent.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray looks for its own address by way of a public one.
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}


@contextlib.contextmanager
def private(token: str) -> Iterator[Path]:
    """Turn this process's environment into that of a Ray of our own. Gives the folder that is its home."""
    before = dict(os.environ)
    # Not under TMPDIR, which is often too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="sweeplab-", dir="/tmp", ignore_cleanup_errors=True) as name:
        home = Path(name)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks cloud metadata addresses.
        (home / "token").touch(0o600)
        (home / "token").write_text(token)
        (home / "environment.json").write_text(json.dumps(before))
        for variable in (variable for variable in before if variable.startswith(("RAY_", "TUNE_"))):
            del os.environ[variable]
        os.environ.update(
            QUIET,
            HOME=name,
            PYTHONUSERBASE=site.getuserbase(),  # Ray may be installed under the real home.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN_PATH=str(home / "token"),
            RAY_memory_monitor_refresh_ms="0",  # It would judge by the whole machine, and we check each trial.
            SWEEPLAB_USER_ENVIRONMENT=str(home / "environment.json"),
        )
        try:
            yield home
        finally:
            os.environ.clear()
            os.environ.update(before)
