"""Compressing distilgpt2: one FFN by each selection and fold, then all six beside Torch-Pruning."""

import copy
from pathlib import Path

import torch
from timing import DATA, scratch

import sweeplab
from sweeplab.core import compress, find_blocks
from sweeplab.core.activations import arguments_of
from sweeplab.core.data.preparing import mapped, prepare_text
from sweeplab.core.data.samples import Corpus
from sweeplab.core.evaluation import evaluate, logits_of
from sweeplab.core.models.pretrained import load_pretrained
from sweeplab.jobs.groups import PYTHON_MANUAL
from sweeplab.jobs.sources import repository

MODEL, SEQUENCE, CALIBRATION, HELD_OUT, TUNING = "distilbert/distilgpt2", 512, 16_384, 8192, 30
TRAIN, VALID = (DATA / "wikitext-2/test.txt", DATA / "wikitext-2/valid.txt") if DATA else (PYTHON_MANUAL,) * 2
SKETCH = {"method": "greedy", "p": 1, "fill": False}
ROWS = {
    "sketch + plain weighted map": SKETCH | {"fold": "weighted"},
    "sketch + through the rank-d basis": SKETCH | {"fold": "basis"},
    "sketch + least squares": SKETCH,
    "magnitude + least squares": {"method": "magnitude"},
    "OMP + least squares": {"method": "omp"},
    "exact p = 2 sketch filled by OMP + least squares": {},
}
PEER = f"""
def pruned():
    import torch, torch_pruning
    from sweeplab.core.models.pretrained import load_pretrained
    from sweeplab.jobs.sources import repository

    model = load_pretrained(repository({MODEL!r}, weights=True), causal=True)
    for block in model.transformer.h:
        for name in ("c_fc", "c_proj"):  # It does not know GPT-2's transposed linear layer.
            old = getattr(block.mlp, name)
            new = torch.nn.Linear(*old.weight.shape)
            new.weight.data, new.bias.data = old.weight.data.T.contiguous(), old.bias.data
            setattr(block.mlp, name, new)
        importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
        example, ignored = torch.randn(1, 4, 768), [block.mlp.c_proj]
        pruner = torch_pruning.pruner.BasePruner
        pruner(block.mlp, example, importance, pruning_ratio=0.5, ignored_layers=ignored).step()
        assert block.mlp.c_fc.out_features == 1536
    return model.eval()
"""
DATA_TABLE = f'train = "{TRAIN}", valid = "{VALID}", sequence = {SEQUENCE}, batch = 1, valid_size = {HELD_OUT}'
STUDY = f"""
[stages.ours]
job = "compress"
params = {{ pretrained = "{MODEL}", data = {{ {DATA_TABLE} }}, finetune.steps = {TUNING} }}
grid.ratio = [0.5, 1.0]

[stages.peer]
job = "train"
[stages.peer.params]
model.kind = "peer:pruned"
data = {{ {DATA_TABLE}, tokenizer = "{MODEL}" }}
steps = {TUNING}
optimizer.lr = 1e-4
"""


def perplexity(model, held_out):
    return torch.tensor(evaluate(lambda tokens: logits_of(model(tokens)), held_out, 1).loss).exp().item()


def one_layer(dense, calibration, held_out):
    """The layers before it are the same in every row, so they are run once."""
    print(f"FFN 2 alone. Dense perplexity {perplexity(dense, held_out):.2f}; then for N = 768 and 1536:", flush=True)
    down = find_blocks(dense)[2].down
    name = down.rpartition(".")[0]
    inputs = list(arguments_of(dense, dense.get_submodule(name), calibration.inputs.split(2)))
    for label, how in ROWS.items():
        found = []
        for ratio in (0.25, 0.5):
            compress((model := copy.deepcopy(dense)).get_submodule(name), inputs, ratio, **how)
            found.append(f"{perplexity(model, held_out):8.2f}")
        print(f"  {label:<50}", *found, flush=True)


def all_layers(held_out):
    Path("peer.py").write_text(PEER)
    exec(PEER, peer := {})
    Path("study.toml").write_text(STUDY)
    sweep = sweeplab.submit("study.toml", quiet=True, workers=1)
    (ours, whole), (theirs,) = sweep.results("ours").rows(named=True), sweep.results("peer").rows(named=True)
    before = whole["untuned_perplexity"], ours["untuned_perplexity"], perplexity(peer["pruned"](), held_out)
    for when, (dense, own, other) in {
        "before": before,
        "after": [r["perplexity"] for r in (whole, ours, theirs)],
    }.items():
        rise = f"our rise is {(own - dense) / (other - dense):.2g} of theirs"
        print(f"All halved, {when} tuning: dense {dense:.2f}, ours {own:.2f}, Torch-Pruning {other:.2f}: {rise}")
    speed = ours["dense_inference_seconds"] / ours["inference_seconds"]
    print(f"  Compressing took {ours['seconds']:.0f} s, and inference is {speed:.2f} times as fast")


if __name__ == "__main__":
    from transformers import AutoTokenizer

    folder = repository(MODEL, weights=True, download=True)
    tokenize = AutoTokenizer.from_pretrained(folder)
    with scratch():
        for name, path in (("train", TRAIN), ("valid", VALID)):
            Path(name).mkdir()
            prepare_text(Path(name), path, None, tokenize)
        train, valid = (Corpus(mapped(Path(name), "tokens"), SEQUENCE) for name in ("train", "valid"))
        one_layer(load_pretrained(folder, causal=True).eval(), train.spread(CALIBRATION), valid.spread(HELD_OUT))
        all_layers(valid.spread(HELD_OUT))
