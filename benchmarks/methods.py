"""The regularizer, the sketch and the spike detectors, each beside the plain way to do the same."""

import csv
import os
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from timing import medians, report
from torch.nn.functional import cross_entropy, softplus

from sweeplab.analysis.spikes import spike_rates
from sweeplab.core import MomentWindow, fit_sketch
from sweeplab.core.activations import recorded
from sweeplab.core.moment_window import log_gaussian_moment
from sweeplab.core.transformer import Transformer


def by_autograd(sites):
    gaussians, total = {q: float(log_gaussian_moment(q, sites[0].shape[-1])) for q in (4, 8)}, 0
    for h in (site.flatten(0, 1) for site in sites):
        centred = h - h.mean(0)
        squares = centred.square()
        radii = (squares / (squares.mean(0) + 1e-6)).sum(1)
        total += sum(softplus(radii.pow(q / 2).mean().log() / q - g - 0.05, beta=50) for q, g in gaussians.items())
    return total / len(sites)


def regularizer(layers, width, batch, sequence):
    model = Transformer(width=width, layers=layers, heads=4, expansion=4, sequence=sequence)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(256, (batch, sequence))

    def step(penalty=None):
        with recorded(model.norms() if penalty else []) as sites:
            loss = cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        (loss + penalty(sites) if penalty else loss).backward()
        optimizer.step()

    bare, ours, plain = medians(step, partial(step, MomentWindow()), partial(step, by_autograd), repeats=60)
    what = f"regularizer, {layers} x {width}, {batch * sequence} tokens (+{ours / bare - 1:.1%} of a step)"
    report(what, ours - bare, "autograd", plain - bare)


def sketch(m, d, p, n):
    random = np.random.default_rng(m)
    basis, fits = random.standard_normal((m, d)) * random.lognormal(size=(m, 1)), []
    fit, measure = medians(lambda: fits.append(fit_sketch(basis, p, n)), lambda: fits[-1].epsilon, repeats=3)
    report(f"greedy sketch, M = {m}, d = {d}, p = {p}, N = {n}", fit)
    report("  its epsilon", measure)


def sketch_quality(data):
    oracle = runpy.run_path(str(data.parent / "lp_oracle.py"))["distortion"]
    basis, rows = np.load(data / "bases" / "distilgpt2-l2.npy"), []
    for row in csv.DictReader((data / "bases" / "reference.csv").read_text().splitlines()):
        if (p := int(row["p"])) != 2:
            columns = basis[:, : int(row["d"])]
            fit, judged = fit_sketch(columns, p, int(row["n"])), []
            ours, theirs = medians(
                partial(getattr, fit, "epsilon"),
                lambda: judged.append(oracle(columns, fit.indices, fit.weights, p)),  # noqa: B023
            )
            rows.append([ours, theirs, fit.epsilon / judged[0], judged[0] / float(row["published"])])
    ours, theirs, agreement, quality = np.array(rows).T
    report(
        f"epsilon on {len(rows)} real cells (at least {agreement.min():.3f} of the oracle's)",
        ours.sum(),
        "oracle",
        theirs.sum(),
    )
    print(f"greedy's epsilon over the published recipe's, geometric mean: {np.exp(np.log(quality).mean()):.2f}")


def spikes(trials, length, window):
    random, size = np.random.default_rng(0), trials * length
    steps = pl.DataFrame(
        {
            "trial_id": np.repeat([f"trial-{trial}" for trial in range(trials)], length),
            "step": np.tile(np.arange(length), trials),
            "loss": random.lognormal(size=size),
            "grad_norm": random.lognormal(size=size),
        }
    )
    frame = steps.to_pandas()

    def by_pandas():
        rolling = frame.groupby("trial_id")[["loss", "grad_norm"]].rolling(window)
        return rolling.mean(), rolling.std(), rolling.median()

    ours, theirs = medians(partial(spike_rates, steps, window), by_pandas, repeats=3)
    report(f"spike rates, {size:,} rows", ours, "pandas' rolling mean, SD and median", theirs)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for size in [(2, 48, 8, 32), (6, 128, 16, 64), (4, 384, 8, 256)]:
        regularizer(*size)
    for size in [(768, 8, 1, 64), (3072, 16, 3, 256), (3072, 8, 1.5, 256), (14336, 16, 1, 1024)]:
        sketch(*size)
    if data := os.environ.get("SWEEPLAB_TEST_DATA"):
        sketch_quality(Path(data).resolve())
    spikes(60, 600, 50)
    spikes(1000, 10_000, 833)
