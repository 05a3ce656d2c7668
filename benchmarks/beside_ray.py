"""Our local and Ray backends beside plain Ray. Needs root: it runs in a network namespace with no route out."""

import contextlib
import logging
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from timing import command, medians, report, scratch

import sweeplab
from sweeplab.cluster.ray.isolation import private

EMPTY, TRAININGS, STEPS = 2000, 24, 50


def ours(name, job, axis, count, on, more=""):
    Path(f"{name}.toml").write_text(f'[stages.a]\njob = "{job}"\ngrid.{axis} = {{ range = [0, {count}] }}\n{more}')
    return medians(command("submit", f"{name}.toml", "--dir", name, "--on", on))[0]


def ours_empty_on_ray():
    """The whole command; and from the first trial's start until the last result is on disk."""
    whole = ours("empty", "jobs:stamp", "x", EMPTY, "ray")
    published = max(part.stat().st_mtime for part in Path("empty/results").iterdir())
    return whole, published - sweeplab.load("empty").results()["y"].min()


def training(config):
    """The `train` job's own function, with nothing of our worker around it."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    import torch.distributed as dist

    if dist.is_initialized():  # In a reused actor. DeepSpeed cannot take a second process group, so the first is kept.
        dist.init_process_group = lambda *_, **__: None
    dist.destroy_process_group = lambda: None
    from sweeplab.jobs.train import train
    from sweeplab.sweep.context import Attempt, Context
    from sweeplab.sweep.folder import Folder

    nobody = SimpleNamespace(stop_requested=bool, barrier=bool, step_logged=bool)
    return train(Context(Folder("."), Attempt(str(config["x"]), "only", ""), 0, 1, nobody), STEPS, seed=config["x"])


@contextlib.contextmanager
def plain_ray():
    with private("0123456789abcdef") as home:
        import ray

        ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=str(home), log_to_driver=False)
        yield ray
        ray.shutdown()


def by_tune(function, count, reuse):
    """With its loggers off. Gives the time at which each trial ended."""
    ended = []
    with plain_ray():
        from ray import tune

        logging.getLogger("ray.tune").setLevel(logging.ERROR)

        class Clock(tune.Callback):
            def on_trial_complete(self, *_, **__):
                ended.append(time.perf_counter())

        space, settings = {"x": tune.grid_search(range(count))}, tune.TuneConfig(reuse_actors=reuse)
        run = tune.RunConfig(storage_path=str(Path.home() / "tune"), verbose=0, callbacks=[Clock()])
        with Path("tune.log").open("a") as log, contextlib.redirect_stdout(log):
            assert not tune.Tuner(function, param_space=space, tune_config=settings, run_config=run).fit().num_errors
    return ended


def by_tasks(count):
    with plain_ray() as ray:
        task = ray.remote(lambda x: {"y": x})
        ray.get([task.remote(x) for x in range(100)])
        return medians(lambda: ray.get([task.remote(x) for x in range(count)]))[0]


if __name__ == "__main__":
    if os.geteuid():
        print("Skipped: the benchmarks beside Ray need root, for their network namespace.")
        sys.exit()
    if sys.argv[1:] != ["inside"]:
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, __file__, "inside"]
        os.execvp("unshare", ["unshare", "--net", *inside])
    with scratch():
        Path("jobs.py").write_text('import time\ndef stamp(x: int):\n    return {"y": time.time()}')
        ended = by_tune(lambda config: {"y": config["x"]}, EMPTY, reuse=True)
        tune_seconds, (whole, steady) = ended[-1] - ended[0], ours_empty_on_ray()
        report(f"--on ray, {EMPTY:,} empty trials, without start-up", steady, "Tune, actors reused", tune_seconds)
        report("  the whole command", whole)
        local = ours("local", "jobs:stamp", "x", 10 * EMPTY, "local")
        report(f"--on local, {10 * EMPTY:,} empty trials", local, "Ray tasks without start-up", by_tasks(10 * EMPTY))
        report("  the same", local, "Tune at the rate above", 10 * tune_seconds)
        trained = ours("trained", "train", "seed", TRAININGS, "ray", f"params.steps = {STEPS}")
        for peer, reuse in (("Tune", False), ("Tune, actors reused", True)):
            (theirs,) = medians(partial(by_tune, training, TRAININGS, reuse))
            report(f"--on ray, {TRAININGS} trainings of {STEPS} steps, with start-up", trained, peer, theirs)
