"""The regularizer and the training loop, each beside the plain way to do the same. On one thread."""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import medians, report, scratch
from torch.nn.functional import cross_entropy, softplus

import sweeplab
from sweeplab.core import MomentWindow
from sweeplab.core.data.samples import Corpus
from sweeplab.core.models.network import Architecture, Network
from sweeplab.core.moment_window import log_gaussian_moment
from sweeplab.core.sites import Sites

SIZES = [(2, 48, 8, 32), (6, 128, 16, 64), (4, 384, 8, 256)]  # Layers, width, batch and sequence.


def by_autograd(sites):
    """The formula as it is written."""
    gaussians, total = {q: float(log_gaussian_moment(q, sites[0].shape[-1])) for q in (4, 8)}, 0
    for h in (site.flatten(0, 1) for site in sites):
        centred = h - h.mean(0)
        radii = (centred / (centred.square().mean(0) + 1e-6).sqrt()).square().sum(1)
        total += sum(softplus(radii.pow(q / 2).mean().log() / q - g - 0.05, beta=50) for q, g in gaussians.items())
    return total / len(sites)


def model_of(layers, width, sequence):
    return Network(Architecture(layers=layers, width=width), (sequence,), 256)


def regularizer(layers, width, batch, sequence):
    model, tokens = model_of(layers, width, sequence), torch.randint(256, (batch, sequence))
    optimizer, sites = torch.optim.AdamW(model.parameters(), fused=True), Sites(model, copy=False)

    def step(penalty=None):
        loss, recorded = cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()), sites.take()
        optimizer.zero_grad()
        (loss + penalty(recorded) if penalty else loss).backward()
        optimizer.step()

    bare, ours, plain = medians(
        step, partial(step, MomentWindow()), partial(step, by_autograd), repeats=20 if width > 128 else 100
    )
    report(f"regularizer, {layers} x {width} (+{ours / bare - 1:.1%} of a step)", ours - bare, "autograd", plain - bare)


def steps():
    """A row of our loop, with all that it logs and no regularizer, beside a DeepSpeed loop that logs nothing."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    from sweeplab.jobs.engine import Engine, deepspeed, joined
    from sweeplab.jobs.groups import Data, Optimizer, Training
    from sweeplab.jobs.stepping import Stepper
    from sweeplab.sweep.rows import to_row

    def compare(device, layers, width, batch, sequence):
        text = Corpus(np.random.default_rng(0).integers(256, size=10**6, dtype=np.uint8), sequence)
        training = Training(steps=1, seed=0, checkpoint_every=0, optimizer=Optimizer(), data=Data(batch=batch))
        model, other = model_of(layers, width, sequence), model_of(layers, width, sequence)
        stepper = Stepper(Engine(model, training, device), training, Sites(model, copy=False))
        config = {"train_batch_size": batch, "gradient_clipping": 0}
        engine, *_ = deepspeed.initialize(
            model=other, optimizer=torch.optim.AdamW(other.parameters(), fused=True), config=config
        )

        def bare():
            inputs, targets = text.batch(batch, 0, 1)
            engine.backward(cross_entropy(engine(inputs).flatten(0, 1), targets.flatten()))
            engine.step()

        ours, theirs = medians(
            lambda: to_row(stepper(text.batch(batch, 0, 1), 1, 1e-3)[0]), bare, repeats=20 if width > 128 else 100
        )
        report(f"a logged step, {layers} x {width} (+{ours / theirs - 1:.1%})", ours, "bare DeepSpeed", theirs)

    with joined(0, 1) as device:
        for size in SIZES:
            compare(device, *size)


STAMPED = """
import time
from sweeplab.core.models.network import Architecture, Network

def build(shape, outputs):
    model = Network(Architecture(), shape, outputs)
    note = lambda module, *_: print([time.time(), module.training], file=open("stamps", "a"))
    model.register_forward_hook(note)
    return model
"""


def between_trials(count):
    """From a trial's last forward pass, in its validation, to the end of the next one's first in training."""
    Path("stamped.py").write_text(STAMPED)
    params = 'params = { steps = 1, model.kind = "stamped:build", data.valid_size = 32 }'
    Path("gaps.toml").write_text(f'[stages.a]\njob = "train"\n{params}\ngrid.seed = {{ range = [0, {count}] }}')
    started = time.time()
    subprocess.run(
        [sys.executable, "-m", "sweeplab", "submit", "gaps.toml", "--workers=1"], check=True, capture_output=True
    )
    stamps = [json.loads(line.lower()) for line in Path("stamps").read_text().splitlines()]
    firsts = [index for index, (_, training) in enumerate(stamps) if training]
    gaps = [stamps[index][0] - stamps[index - 3][0] for index in firsts[1:]]
    assert sweeplab.load("sweeps/gaps").status().finished
    report(
        "from one training to the next one's first step",
        statistics.median(gaps),
        "a fresh process",
        stamps[firsts[0]][0] - started,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for size in SIZES:
        regularizer(*size)
    steps()
    with scratch():
        between_trials(8)
