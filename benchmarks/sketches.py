"""The sketch methods beside the published recipe, on one thread.

With SWEEPLAB_TEST_DATA, the reference grid is run and its independent oracle is the judge.
"""

import csv
import math
import resource
import runpy
import time
from functools import partial

import numpy as np
import torch
from timing import DATA, medians, report

from sweeplab.core import fit_sketch
from sweeplab.core.activations import Components, Spread, arguments_of, as_tokens
from sweeplab.core.compression.blocks import find_blocks
from sweeplab.core.models.pretrained import load_pretrained
from sweeplab.jobs.groups import PYTHON_MANUAL
from sweeplab.jobs.sources import repository

METHODS = ("minimax", "greedy", "published")
ORACLE = runpy.run_path(str(DATA.parent / "lp_oracle.py"))["distortion"] if DATA else None
FRESH_CELLS = [(4, 1, 48), (6, 3, 96), (12, 1, 192), (16, 3, 48), (8, 1.5, 64)]


def geometric_mean(values):
    return float(np.exp(np.log(values).mean()))


def compare(name, basis, cells, reference=None):
    errors, seconds, agreement = ({method: [] for method in METHODS} for _ in range(3))
    for d, p, n in cells:
        for method in METHODS:
            started = time.perf_counter()
            sketch = fit_sketch(basis[:, :d], p, n, method)
            seconds[method].append(time.perf_counter() - started)
            judged = ORACLE(basis[:, :d], sketch.indices, sketch.weights, p) if ORACLE else sketch.epsilon
            errors[method].append(judged)
            agreement[method] += [sketch.epsilon / judged] if method == "minimax" else []
    print(
        f"{name}, {len(cells)} cells; minimax's own epsilon is at least {min(agreement['minimax']):.3f} of the judge's"
    )
    for method in METHODS:
        rivals = {"our published": errors["published"]} | ({"the reference's": reference} if reference else {})
        lower = {rival: np.divide(theirs, errors[method]) for rival, theirs in rivals.items()}
        text = "; ".join(
            f"{geometric_mean(r):.2f} times below {rival} (least {min(r):.2f})" for rival, r in lower.items()
        )
        report(f"  {method}: {text}", sum(seconds[method]), "published", sum(seconds["published"]))


def fresh_basis(name, layer):
    from transformers import AutoTokenizer

    folder = repository(name, weights=True, download=True)
    model, text = load_pretrained(folder, causal=False).eval(), PYTHON_MANUAL.read_text()[:60_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(text, verbose=False)["input_ids"][:4096]).view(
        -1, 8, 128
    )
    wide = arguments_of(model, model.get_submodule(find_blocks(model)[layer].down), tokens)
    return Components.of(Spread.of(map(as_tokens, wide)), 16).basis(16).numpy()


def large():
    random = np.random.default_rng(0)
    basis = random.standard_normal((14_336, 16)) * random.lognormal(size=(14_336, 1))
    (seconds,) = medians(partial(fit_sketch, basis, 1, 1024, "greedy"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    report(f"greedy, M = 14,336, d = 16, N = 1,024 (the process peaks at {peak:.2f} GB)", seconds)


def circle():
    angles = np.arange(3000) * math.pi / 3000
    basis = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    worst = max(fit_sketch(basis, 1, n).epsilon / math.tan(math.pi / (4 * n)) ** 2 for n in (2, 5, 11, 16, 23, 29, 32))
    print(f"the circle, N from 2 to 32: at most {worst - 1:.1%} above the optimum")


if __name__ == "__main__":
    torch.set_num_threads(1)
    large()
    circle()
    if DATA:
        rows = [
            row for row in csv.DictReader((DATA / "bases/reference.csv").read_text().splitlines()) if row["p"] != "2"
        ]
        cells = [tuple(int(row[key]) for key in "dpn") for row in rows]
        compare(
            "distilgpt2", np.load(DATA / "bases/distilgpt2-l2.npy"), cells, [float(row["published"]) for row in rows]
        )
    compare("MiniLM, FFN 3", fresh_basis("sentence-transformers/all-MiniLM-L6-v2", 3), FRESH_CELLS)
    compare("GPT-2, FFN 7", fresh_basis("openai-community/gpt2", 7), FRESH_CELLS)
