import io
import json
import math

import numpy as np
import polars as pl
import pytest
import torch
from harness import Project, tiny_language_model
from PIL import Image
from safetensors.numpy import save_file

import sweeplab
from sweeplab.core import Sketch, fit_sketch, load_compressed
from sweeplab.core.data.samples import Corpus
from sweeplab.core.evaluation import evaluate
from sweeplab.core.models.network import Architecture, Network
from sweeplab.jobs.groups import PYTHON_MANUAL

STUDY = """
[stages.train]
job = "train"
params = { steps = 60, model.width = 16, optimizer.lr = 0.01, data.valid_size = 2048 }
arms = { sound = {}, wrecked = { optimizer.lr_factor = 1e32 } }

[stages.sketch]
job = "sketch"
after = "train"
params.method = "greedy"
grid = [
    { d = 2, p = 2 },
    { variance = 0.6, target_epsilon = 0.1 },
    { layer = "blocks.1.ffn.body.activation", d = 2, p = 2 },
]

[stages.compress]
job = "compress"
after = "train"
params = { d = 4, ratio = 0.25, finetune = { steps = 30, optimizer.lr = 0.003, deepspeed.zero_stage = 3 } }
resources.ranks = 2

[stages.others]
job = "sketch"
params = { method = "greedy", n = 12, d = 3 }
arms.npy = { basis = "basis.npy" }
arms.parquet = { basis = "basis.parquet" }
arms.lists = { basis = "lists.parquet", tensor = "row" }
arms.safetensors = { basis = "basis.safetensors", tensor = "u" }
arms.activations = { activations = "activations.npy" }
arms.circle = { sphere = 600, d = 2, method = "minimax" }
arms.pretrained = { pretrained = "tiny", layer = "model.layers.0.mlp.act_fn", calibration = 2048 }
arms.vision = { pretrained = "resnet", layer = "embedder.embedder.activation", data.train = "images.parquet" }
"""
BASIS = np.random.default_rng(0).standard_normal((90, 5))
pytestmark = pytest.mark.xdist_group("sketch")


def tiny_vision_model(root):
    from transformers import ResNetConfig, ResNetModel

    ResNetModel(ResNetConfig(embedding_size=40, hidden_sizes=[8], depths=[1])).save_pretrained(root / "resnet")
    settings = {"size": {"shortest_edge": 16}, "image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    (root / "resnet/preprocessor_config.json").write_text(json.dumps(settings))
    files = [io.BytesIO() for _ in range(20)]
    for seed, file in enumerate(files):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(file, "png")
    pl.DataFrame({"image": [file.getvalue() for file in files], "label": 0}).write_parquet(root / "images.parquet")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    project = Project(root := tmp_path_factory.mktemp("sketch"))
    np.save(root / "basis.npy", BASIS)
    np.save(root / "activations.npy", np.random.default_rng(1).standard_normal((2500, 3)) @ BASIS[:, :3].T)
    pl.DataFrame(BASIS).write_parquet(root / "basis.parquet")
    pl.DataFrame({"name": "a", "row": BASIS.tolist()}).write_parquet(root / "lists.parquet")
    save_file({"u": BASIS, "other": np.ones(1)}, root / "basis.safetensors")
    tiny_language_model(root / "tiny", PYTHON_MANUAL.read_text()[:20_000])
    tiny_vision_model(root)
    sweep = sweeplab.submit(project.write("study.toml", STUDY), quiet=True)
    assert sweep.status().finished, sweep.status().failures
    return sweep


def test_every_source(sweep):
    rows = {row["arm"]: row for row in sweep.results("others").iter_rows(named=True)}
    expected = fit_sketch(BASIS[:, :3], 1, 12, "greedy")
    for arm in ("npy", "parquet", "lists", "safetensors", "activations"):
        saved = Sketch.load(rows[arm]["trial_artifacts"] + "/sketch.safetensors")
        assert saved.indices.tolist() == expected.indices.tolist() and rows[arm]["rows"] == 12
        assert [saved.epsilon, rows[arm]["largest_weight"]] == pytest.approx(
            [expected.epsilon, expected.weights.max()], rel=1e-3
        )
    exact = rows["activations"]
    assert exact["explained_variance"] == pytest.approx(1, abs=1e-4)
    assert 0 < exact["held_out_error"] < exact["held_out_max_error"] <= exact["epsilon"]
    assert all(0.8 * row["epsilon"] < row["random_epsilon"] <= 1.001 * row["epsilon"] for row in rows.values())
    assert rows["circle"]["epsilon"] == pytest.approx(math.tan(math.pi / 48) ** 2, rel=0.1)
    assert (rows["pretrained"]["m"], rows["vision"]["m"]) == (64, 40) and 0 < rows["pretrained"][
        "explained_variance"
    ] < 1


def test_sketches_of_a_trained_model(sweep):
    by_index, searched, by_name = sweep.results("sketch").filter(arm="sound").rows(named=True)
    assert by_index["epsilon"] < 1e-10 < by_index["held_out_error"] == by_name["held_out_error"]
    assert (by_index["m"], by_index["n"], by_index["rows"]) == (64, 16, 3)
    assert searched["explained_variance"] >= 0.6 and searched["epsilon"] <= 0.1 and searched["n"] == searched["rows"]
    assert sweep.results("sketch").filter(arm="wrecked")["epsilon"].is_null().all()
    assert len(list(sweep.path.glob("cache/*/components.safetensors"))) == 2 * 2 + 3


def test_a_compressed_model_is_measured_tuned_and_loads_again(sweep):
    row, wrecked = sweep.results("compress").rows(named=True)
    assert row["dense_loss"] == pytest.approx(sweep.results("train")["valid_loss"][0]) and wrecked["loss"] is None
    assert row["loss"] < row["untuned_loss"] < row["dense_loss"] + 0.1
    assert (row["dense_activation_bytes"], row["activation_bytes"]) == (2 * 32 * 64 * 4, 2 * 32 * 16 * 4)
    assert row["dense_parameters"] - row["parameters"] == 2 * 48 * (2 * 16 + 1) and row["inference_seconds"] > 0
    assert sweep.results("compress", "blocks")["kept", "sketch_rows"].rows() == [(16, 10)] * 2

    model = load_compressed(Network(Architecture(width=16), (32,), 256), row["trial_artifacts"] + "/model.safetensors")
    text = Corpus(np.fromfile(PYTHON_MANUAL, np.uint8), 32)
    assert evaluate(model, text[-(len(text) // 10) :].spread(2048), 64).loss == pytest.approx(row["loss"], abs=1e-5)
    assert torch.tensor([row["perplexity"]]).log().item() == pytest.approx(row["loss"])


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ('job = "sketch"', "no model to work on"),
        ('job = "sketch", params = { sphere = 100, n = 4 }', "d = 8 is more than N = 4"),
        ('job = "sketch", params = { sphere = 100, n = 40, target_epsilon = 0.1 }', "cannot both be set"),
        ('job = "sketch", params = { sphere = 100, p = 0.5 }', "p: should be greater than or equal to 1"),
        ('job = "sketch", params.basis = "study.toml"', "not a matrix"),
        ('job = "sketch", after = "train", params.layer = 2', "layers are 0 to 1"),
        ('job = "compress", after = "train", params = { method = "omp", fold = "basis" }', "needs least-squares"),
        ('job = "compress", after = "train", params.ratio = 0.01', "more than N = 2"),
    ],
)
def test_refusals(project, stage, message):
    with pytest.raises(sweeplab.BadInput, match=message):
        sweeplab.submit(project.write("study.toml", f'stages.train.job = "train"\nstages.a = {{ {stage} }}'))
