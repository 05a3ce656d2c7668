"""Every command and public function that has no peer, at a usual size and at ten times that."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from timing import medians, scratch

JOB = """
def logs(context, lr: float, seed: int, slow: bool = False):
    import random
    for step in range(200):
        context.log(step=step, loss=random.lognormvariate(0, 0.3), grad_norm=random.lognormvariate(0, 1))
    print("finished")
    return {"valid_loss": lr}
"""
STUDY = """
[stages.a]
job = "jobs:logs"
samples = {}
grid = {{ lr = {{ loguniform = [1e-4, 1] }}, seed = {{ range = [0, 10] }} }}
arms = {{ baseline = {{}}, slow = {{ slow = true }} }}
"""
COMMANDS = [
    "init custom --out NAME-new/custom.toml",
    "plan NAME.toml --dir NAME --on local",
    "submit NAME.toml --dir NAME",
    "status NAME",
    "resume NAME",
    "logs NAME",
    "cancel NAME",
    "results NAME",
    "results NAME --sql 'select arm, avg(loss) from steps group by arm'",
    "results NAME --table steps --out NAME.parquet",
    "results NAME --table steps --out NAME.csv",
    "analyze NAME",
    "analyze NAME.csv",
]


def measured(words):
    """The seconds, and the gigabytes of the largest process."""
    started = time.perf_counter()
    process = subprocess.Popen(f"{sys.executable} -m sweeplab {words} >/dev/null 2>&1", shell=True)
    _, failed, usage = os.wait4(process.pid, 0)
    assert not failed, words
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def commands():
    Path("jobs.py").write_text(JOB)
    for name, samples in (("small", 25), ("large", 250)):
        Path(f"{name}.toml").write_text(STUDY.format(samples))
    print("500 and 5,000 trials of 200 logged steps")
    for words in COMMANDS:
        small, large = (measured(words.replace("NAME", name)) for name in ("small", "large"))
        print(
            f"  {words[:48]:<50}{small[0]:6.2f} s {large[0]:6.2f} s {small[1]:6.2f} GB {large[1]:5.2f} GB", flush=True
        )


def calls(scale):
    import torch
    from torch import nn

    from sweeplab import core

    torch.manual_seed(0)
    basis, h = torch.randn(1000 * scale, 8) * torch.randn(1000 * scale, 1).exp(), torch.randn(1024 * scale, 256)
    sketch, sketcher = core.fit_sketch(basis, 1.5, 64, "greedy"), core.Sketcher(basis, 1.5)

    def build():
        return nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))

    regularizer, narrow = core.attach(watched := build()), build()
    return {
        "MomentWindow, with its gradient": lambda: core.MomentWindow()(h.clone().requires_grad_()).backward(),
        "attach, with the model's step": lambda: (watched(h).sum() + regularizer.penalty()).backward(),
        **{f"fit_sketch, {m}": partial(core.fit_sketch, basis, 1.5, 64, m) for m in ("minimax", "greedy", "lewis")},
        "Sketch.epsilon": lambda: sketch.epsilon,
        "Sketcher, for a target epsilon": partial(sketcher.fit, epsilon=0.1, method="greedy"),
        "Sketch.save and load": lambda: (sketch.save("sketch"), core.Sketch.load("sketch")),
        "compress": partial(core.compress, narrow, h.split(512), 0.5),
        "save_ and load_compressed": lambda: (core.save_compressed(narrow, "m"), core.load_compressed(build(), "m")),
    }


def functions():
    print("1,000 and 10,000 rows or tokens")
    for (name, small), large in zip(calls(1).items(), calls(10).values(), strict=True):
        print(f"  {name:<50}", *(f"{seconds:6.3f} s" for seconds in medians(small, large)), flush=True)


if __name__ == "__main__":
    with scratch():
        commands()  # First, since a child's peak memory starts at its parent's.
        functions()
