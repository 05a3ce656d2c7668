"""Empty trials on bare Ray tasks and on Ray Tune at its best, start-up excluded. Prints trials per second of each.

By default Ray asks cloud metadata addresses, a public DNS address and its usage collector. All three are turned
off here, and sweeps.py runs this in a network namespace that has only loopback.
"""

import os
import socket
import tempfile
import time
from pathlib import Path

TASKS, TUNE_TRIALS = 10_000, 300


def empty(x):
    return {"y": x}


def rates(home):
    import ray
    from ray import tune

    ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=f"{home}/ray", log_to_driver=False)
    task, finished = ray.remote(empty), []
    ray.get([task.remote(x) for x in range(100)])
    started = time.perf_counter()
    ray.get([task.remote(x) for x in range(TASKS)])
    tasks = TASKS / (time.perf_counter() - started)

    class Clock(tune.Callback):
        def on_trial_complete(self, *_, **__):
            finished.append(time.perf_counter())

    space, settings = {"x": tune.grid_search(range(TUNE_TRIALS))}, tune.TuneConfig(reuse_actors=True)
    run = tune.RunConfig(storage_path=f"{home}/tune", verbose=0, callbacks=[Clock()])
    tune.Tuner(lambda config: empty(config["x"]), param_space=space, tune_config=settings, run_config=run).fit()
    ray.shutdown()
    return tasks, (TUNE_TRIALS - 21) / (finished[-1] - finished[20])


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex() if Path("/proc/net/route").read_text().count(f"\n{name}\t")]:
        raise SystemExit("This runs only in a network namespace with no route out.")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        )
        print(*rates(home))
