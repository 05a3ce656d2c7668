"""The training loop beside a plain one, under every placement, and after a kill."""

import json
import math
import os
import subprocess
import sys

import polars as pl
import pytest
import torch
from harness import Project, eventually
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import sweeplab
from sweeplab.core import MomentWindow, attach
from sweeplab.core.data.samples import Corpus
from sweeplab.core.models.network import Architecture, Network
from sweeplab.jobs.groups import PYTHON_MANUAL, Optimizer
from sweeplab.jobs.training import learning_rate

TAIL = 'regularizer.preset = "tail", regularizer.weight = 20'
SMALL = "steps = 20, model.width = 16, optimizer.lr = 0.01, data.valid_size = 512"
SGD = 'optimizer = { kind = "sgd", warmup = 5, schedule = "cosine", clip = 0.7, z_loss = 0.01, weight_decay = 0.1 }'
ONE_RANK = {
    "plain": TAIL,
    "zero-1": f"{TAIL}, deepspeed.zero_stage = 1",
    "accumulated": f"{TAIL}, deepspeed.accumulation = 4",
    "groups": f"{TAIL}, regularizer.group = 2, deepspeed.accumulation = 2",
    "baseline": "",
    "sgd": SGD,
    "budget": f"{TAIL}, flops = 5e8",
    "wrecked": "optimizer.lr_factor = 1000",
    "infinite": "optimizer.lr_factor = 1e32, deepspeed.zero_stage = 2",
    "published": 'regularizer.preset = "published", model.width = 128',
    "bf16": f'{TAIL}, deepspeed.precision = "bf16"',
    "fp16": f'{TAIL}, deepspeed = {{ precision = "fp16", zero_stage = 2, config = "scale.json" }}',
}
TWO_RANKS = {
    "zero-0": TAIL,
    "zero-1": f"{TAIL}, deepspeed.zero_stage = 1",
    "zero-2": f"{TAIL}, deepspeed.zero_stage = 2, deepspeed.accumulation = 2",
    "zero-3": f"{TAIL}, deepspeed.zero_stage = 3, deepspeed.accumulation = 2",
    "groups": f"{TAIL}, regularizer.group = 2",
    "baseline": "deepspeed.accumulation = 2",
    "bf16": f'{TAIL}, deepspeed.precision = "bf16", deepspeed.zero_stage = 3',
}
pytestmark = pytest.mark.xdist_group("train")


def stage(name, arms, more="", params=SMALL):
    lines = "\n".join(f"arms.{arm} = {{ {settings} }}" for arm, settings in arms.items())
    return f'[stages.{name}]\njob = "train"\nversion = "{name}"\nparams = {{ {params} }}\n{more}\n{lines}\n'


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("train"))
    project.write("scale.json", '{"fp16": {"enabled": "auto", "initial_scale_power": 19, "hysteresis": 1}}')
    project.write("study.toml", stage("one", ONE_RANK) + stage("two", TWO_RANKS, "resources.ranks = 2"))
    sweep = sweeplab.submit(project.file, quiet=True)
    assert sweep.status().finished, sweep.status().failures
    return sweep


def plain_loop(window=None, groups=1, sgd=False):
    """The same training with no DeepSpeed: its rows, and the model that it ends with."""
    text = Corpus(torch.frombuffer(bytearray(PYTHON_MANUAL.read_bytes()), dtype=torch.uint8).numpy(), 32)
    torch.manual_seed(0)
    model, rows, text = Network(Architecture(width=16), (32,), 256), [], text[: -(len(text) // 10)]
    optimizer = (
        torch.optim.SGD(model.parameters(), 1, 0.9, weight_decay=0.1) if sgd else torch.optim.Adam(model.parameters())
    )
    regularizer = attach(model, window, monitor=window is None)
    for step in range(1, 21):
        factor = step / 5 if step <= 5 else (1 + math.cos(math.pi * (step - 6) / 15)) / 2
        optimizer.param_groups[0]["lr"] = 0.01 * (factor if sgd else 1)
        optimizer.zero_grad()
        row = 0
        for inputs, targets in text.batch(8, 0, step).split(8 // groups):
            logits = model(inputs)
            loss, penalty = cross_entropy(logits.flatten(0, 1), targets.flatten()), regularizer.penalty()
            ((loss + penalty + sgd * 0.01 * logits.logsumexp(2).square().mean()) / groups).backward()
            row += torch.stack([loss, penalty, regularizer.statistics["moment_ratio_8"]]).detach() / groups
        rows.append([*row, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7 if sgd else math.inf)])
        optimizer.step()
    return torch.tensor(rows), model


def rows_of(sweep, name, arm):
    steps = sweep.results(name, "steps").filter(arm=arm)
    assert steps["step"].to_list() == list(range(1, 21))
    return torch.tensor(steps["loss", "penalty", "moment_ratio_8", "grad_norm"].fill_null(math.nan).rows())


@pytest.mark.parametrize(
    ("reference", "trials"),
    [
        (
            {"window": MomentWindow(weight=20)},
            ["one.plain", "one.zero-1", "one.accumulated", *(f"two.zero-{z}" for z in range(4))],
        ),
        ({"window": MomentWindow(weight=20), "groups": 4}, ["one.groups", "two.groups"]),
        ({}, ["one.baseline", "two.baseline"]),
        ({"sgd": True}, ["one.sgd"]),
    ],
)
def test_any_placement_trains_like_a_plain_loop(sweep, reference, trials):
    expected, model = plain_loop(**reference)
    assert expected[:, 3].max() > (1 if "window" in reference else 0.7)  # So that clipping shows.
    for name, arm in (trial.split(".") for trial in trials):
        found = rows_of(sweep, name, arm)
        torch.testing.assert_close(found[:, 0], expected[:, 0], atol=1e-4, rtol=0)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
        weights = load_file(sweep.results(name).filter(arm=arm)["trial_artifacts"].item() + "/model.safetensors")
        torch.testing.assert_close(weights["head.weight"], model.head.weight.detach(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["one", "two"])
def test_bf16_follows_fp32(sweep, name):
    found, expected = rows_of(sweep, name, "bf16"), rows_of(sweep, "one", "plain")
    torch.testing.assert_close(found[:, 0], expected[:, 0], atol=0.05, rtol=0)
    assert abs(found[0, 3] / expected[0, 3] - 1) < 0.05 and not found.equal(expected)


def test_fp16_skips_steps_while_its_scale_settles_and_that_is_no_divergence(sweep):
    norms = rows_of(sweep, "one", "fp16")[:, 3]
    assert norms[0].isnan() and 0.1 < norms[-1] < 10
    assert not sweep.results("one").filter(arm="fp16")["diverged"].item()


def test_a_trials_row(sweep):
    rows = {row["arm"]: row for row in sweep.results("one").iter_rows(named=True)}
    plain, steps = rows["plain"], sweep.results("one", "steps").filter(arm="plain")
    assert plain["perplexity"] == pytest.approx(math.exp(plain["valid_loss"]))
    assert plain["grad_norm_variance"] == pytest.approx(steps["grad_norm"].var())
    assert (
        plain["margin_violation_rate"] == (steps["margin_violations"] > 0).mean() and plain["upper_violation_rate"] == 0
    )
    assert plain["tokens_per_second"] > 20 * 256 / plain["trial_seconds"] and plain["peak_memory_bytes"] > 2**20
    assert plain["flops_used"] - rows["baseline"]["flops_used"] == 20 * 256 * 5 * 16 * 20
    step_flops = plain["flops_used"] / 20
    assert rows["budget"]["flops_used"] == step_flops * rows["budget"]["steps_run"] == 5e8 // step_flops * step_flops
    assert rows["published"]["penalty_gradient_share"] < 0.05 < plain["penalty_gradient_share"]
    shares = sweep.results("two").filter(pl.col("arm").str.starts_with("zero"))["penalty_gradient_share"]
    assert shares.to_list() == pytest.approx([plain["penalty_gradient_share"]] * 4, rel=0.01)
    assert {arm: row["diverged_step"] for arm, row in rows.items() if row["diverged"]}.keys() == {"wrecked", "infinite"}
    assert math.isfinite(rows["wrecked"]["valid_loss"]) and rows["wrecked"]["diverged_step"] == 2
    assert rows["infinite"]["diverged_step"] == rows["infinite"]["steps_run"] < 20


def test_schedules():
    rates = [learning_rate(Optimizer(lr=1, warmup=2, schedule="linear"), step, 6) for step in range(1, 7)]
    assert rates == [0.5, 1, 1, 0.75, 0.5, 0.25]


# Kills its process in a later step, unless the trial has been through that.
FRAGILE = """
    import os
    from pathlib import Path

    def build(shape, outputs, dropout):
        from sweeplab.core.models.network import Architecture, Network

        model, calls = Network(Architecture(width=16, dropout=dropout), shape, outputs), []

        def count(*_):
            calls.append(1)
            if len(calls) == 18 and Path("fragile").exists() and os.environ["RANK"] == "0":
                os.kill(os.getpid(), 9)

        model.register_forward_pre_hook(count)
        return model
"""


def test_a_killed_run_goes_on_bit_for_bit_and_on_another_number_of_ranks(project):
    params = f'{SMALL}, {TAIL}, checkpoint_every = 4, model.kind = "jobs:build"'
    same = {
        "zero-0": "",
        "zero-3": 'deepspeed.zero_stage = 3, optimizer.kind = "sgd"',
        "bf16": 'deepspeed.zero_stage = 2, deepspeed.precision = "bf16"',
        "fp16": 'deepspeed = { precision = "fp16", zero_stage = 1, config = "scale.json" }',
    }
    project.write("scale.json", '{"fp16": {"initial_scale_power": 19, "loss_scale_window": 5}}')

    def study(ranks):
        first = stage("same", same, "resources.ranks = 2", params + ", model.dropout = 0.1")
        return first + stage("other", {"a": "deepspeed.zero_stage = 2"}, f"resources.ranks = {ranks}", params)

    project.define(FRAGILE, study(2))
    calm = sweeplab.submit(project.file, project.root / "calm", quiet=True)
    project.write("fragile", "")
    project.submit(code=1)
    assert project.counts() == {"failed": 5}
    assert all(len(list(trial.glob("*/manifest.json"))) == 2 for trial in project.folder.glob("checkpoints/*"))
    (project.root / "fragile").unlink()
    project.write("study.toml", study(1))
    project.submit()
    assert project.results()["trial_resumes"].to_list() == [1] * 5
    assert project.results("same", "steps").equals(calm.results("same", "steps"))
    assert project.results("same")["valid_loss"].equals(calm.results("same")["valid_loss"])
    for folders in zip(*(each.results("same")["trial_artifacts"] for each in (project, calm)), strict=True):
        torch.testing.assert_close(*(load_file(f"{folder}/model.safetensors") for folder in folders), atol=0, rtol=0)
    resumed, undisturbed = (each.results("other", "steps")["loss"].to_list() for each in (project, calm))
    assert resumed == pytest.approx(undisturbed, abs=1e-4)


def test_status_shows_the_step_and_loss_of_a_running_trial(project):
    project.write("study.toml", 'stages.a = { job = "train", params.steps = 1_000_000 }')
    project.start_submit()
    eventually(lambda: list(project.folder.glob("checkpoints/*/.latest.json")))
    (trial,) = eventually(
        lambda: [t for t in json.loads(project.run("status", "out", "--json"))["trials"] if t["step"]]
    )
    assert 0 < trial["loss"] < 7 and f"{trial['trial']} is at step" in project.run("status", "out")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ('model.kind = "gmpl"', "Did you mean 'gmlp'"),
        ('model.kind = "mine:build"', "model.kind: there is no module 'mine'"),
        ('model = { pretrained = "gpt2", width = 64 }', "has its own width"),
        ("deepspeed.accumulation = 3", "cannot split 8 samples"),
        ("data.noise.rate = 0.1", "images only"),
        ('data.train = "wikitext2"', "wikitext2: No such file"),
        ('data.train = "not.parquet"', "not a Parquet file"),
        ('deepspeed.config = "clips.json"', "sets gradient_clipping to 1.0. Remove that, or set it in the sweep file"),
        ('deepspeed.config = "study.toml"', "not valid JSON"),
    ],
)
def test_what_cannot_be_trained_is_refused_at_submission(project, params, message):
    project.write("clips.json", '{"gradient_clipping": 1.0}')
    project.write("not.parquet", "text")
    project.write("study.toml", f'stages.a = {{ job = "train", params = {{ {params} }} }}')
    with pytest.raises(sweeplab.BadInput, match=message):
        sweeplab.submit(project.file)


@pytest.mark.gpu
def test_bf16_over_nccl(project, sweep):
    arms = {f"zero-{z}": f'{TAIL}, deepspeed.precision = "bf16", deepspeed.zero_stage = {z}' for z in range(4)}
    project.write("study.toml", stage("gpu", arms, f"resources.gpus = {min(2, torch.cuda.device_count())}"))
    on_gpu = sweeplab.submit(project.file, quiet=True)
    for arm in arms:
        torch.testing.assert_close(
            rows_of(on_gpu, "gpu", arm)[:, 0], rows_of(sweep, "one", "plain")[:, 0], atol=0.05, rtol=0
        )


WATCHED = """
import torch

def initialise():
    raise SystemExit("CUDA was initialised")

torch.cuda.is_available, torch.cuda.device_count, torch.cuda._lazy_init = lambda: True, lambda: 2, initialise
import sweeplab.jobs.compressing, sweeplab.jobs.sketching, sweeplab.jobs.train_run, deepspeed
print(deepspeed.get_accelerator().device_name())
"""


def test_the_template_of_a_gpu_stage_leaves_cuda_alone():
    """A process that has initialised CUDA cannot be forked. Only the driver's answers are made up here."""
    output = subprocess.check_output(
        [sys.executable, "-c", WATCHED], env=os.environ | {"SWEEPLAB_GPUS": "1"}, text=True
    )
    assert output.split()[-1] == "cuda"
