import math

import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import sweeplab
from sweeplab.core import MomentWindow
from sweeplab.core.activations import recorded
from sweeplab.core.text import Corpus
from sweeplab.core.transformer import Transformer
from sweeplab.jobs.train import PYTHON_MANUAL

STUDY = """
[stages.one]
job = "train"
params = { steps = 20, model.width = 16, optimizer.lr = 0.01, regularizer = { preset = "tail", weight = 20 } }
grid.deepspeed.zero_stage = [0, 1]

[stages.two]
job = "train"
version = "so that it is not the same trials as the first stage's"
params = { steps = 20, model.width = 16, optimizer.lr = 0.01, regularizer = { preset = "tail", weight = 20 } }
grid.deepspeed.zero_stage = [0, 1, 2, 3]
resources.ranks = 2

[stages.wrecked]
job = "train"
params = { steps = 20, model.width = 16 }
grid = { optimizer.lr = [10, 1e30], deepspeed.zero_stage = [0, 2] }

[stages.sketch]
job = "sketch"
after = "wrecked"
params = { d = 2, p = 2 }
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    file = tmp_path_factory.mktemp("train") / "study.toml"
    file.write_text(STUDY)
    sweep = sweeplab.submit(file, quiet=True)
    assert sweep.status().finished, sweep.status().failures
    return sweep


@pytest.fixture(scope="module")
def plain_torch():
    """The same training as a bare loop: its rows, and the model that it ends with."""
    whole = Corpus.open(PYTHON_MANUAL, 32)
    text, _ = whole.split(len(whole.tokens) // 10)
    torch.manual_seed(0)
    model = Transformer(width=16, layers=2, heads=4, expansion=4, sequence=32)
    optimizer, rows = torch.optim.Adam(model.parameters(), lr=0.01), []
    for step in range(1, 21):
        batch = text.batch(8, 0, step)
        with recorded(model.norms()) as sites:
            loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        penalty = sum(map(MomentWindow(weight=20), sites)) / len(sites)
        optimizer.zero_grad()
        (loss + penalty).backward()
        rows.append([loss.item(), penalty.item(), torch.cat([p.grad.flatten() for p in model.parameters()]).norm()])
        optimizer.step()
    return torch.tensor(rows), model


@pytest.mark.parametrize(("stage", "zero_stage"), [("one", 0), ("one", 1), *(("two", z) for z in range(4))])
def test_any_ranks_and_zero_stage_train_like_a_plain_loop(sweep, plain_torch, stage, zero_stage):
    expected, model = plain_torch
    assert expected[:, 2].max() > 1  # So DeepSpeed's default clipping would show.
    chosen = pl.col("deepspeed.zero_stage") == zero_stage
    steps = sweep.results(stage, "steps").filter(chosen)
    assert steps["step"].to_list() == list(range(1, 21))
    torch.testing.assert_close(
        torch.tensor(steps["loss", "penalty", "grad_norm"].rows()), expected, atol=1e-4, rtol=1e-3
    )
    weights = load_file(sweep.results(stage).filter(chosen)["trial_artifacts"].item() + "/model.safetensors")
    torch.testing.assert_close(weights["head.weight"], model.head.weight.detach(), atol=1e-3, rtol=0)


def test_divergence_is_a_result(sweep):
    wrecked = sweep.results("wrecked")
    assert wrecked["diverged"].all() and not sweep.results("one")["diverged"].any()
    assert wrecked["diverged_step"].is_not_null().to_list() == [False, False, True, True]
    assert all(map(math.isfinite, wrecked["valid_loss"][:2]))
    assert sweep.results("sketch")["epsilon"].is_null().to_list() == [False, False, True, True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error_not_a_slow_run(project):
    project.write("study.toml", 'stages.a = { job = "train", resources.gpus = 1 }')
    assert "finds no GPU" in project.submit(code=1, env={"CUDA_VISIBLE_DEVICES": "0"})
