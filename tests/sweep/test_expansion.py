import base64
import hashlib

import numpy as np
import pytest
from scipy import stats

from sweeplab import BadInput
from sweeplab.sweep.expansion import expand

JOBS = """
    from __future__ import annotations

    import dataclasses
    from pathlib import Path
    from typing import TYPE_CHECKING

    if TYPE_CHECKING:
        from sweeplab import Context

    @dataclasses.dataclass(frozen=True)
    class Model:
        width: int = 8
        layers: int = 1

    def f(x: int, lr: float = 1, model: Model = Model(width=16), file: Path | None = None, context: Context = None):
        return {}
"""
STAGE = '[stages.a]\njob = "jobs:f"\n'
ASHA = 'asha = { metric = "loss", mode = "min", grace = 5, max_step = 50 }'


@pytest.fixture
def trials(project):
    def trials(settings, stage="a", code=JOBS, head=STAGE):
        project.define(code, head + settings)
        return expand(project.file).trials[stage].to_pydict()

    return trials


def test_the_id_is_the_documented_hash(trials):
    text = '["jobs:f",0,null]\n\n{"lr":1.0,"model":{"layers":1,"width":16},"x":3}'
    expected = base64.b32encode(hashlib.sha256(text.encode()).digest()[:10]).decode().lower()
    assert trials("params.x = 3")["trial_id"] == [expected]


@pytest.mark.parametrize(
    "same",
    [
        "params = { lr = 0.001, x = 1 }",
        "grid = { x = [1, 1], lr = [1e-3] }",
        'params = { x = 1, lr = 1e-3, "model.width" = 16 }\nresources = { cpus = 2, time = "1h" }',
        "params.x = 1\narms.label = { lr = 1e-3 }",
    ],
)
def test_spelling_labels_and_resources_leave_the_id_alone(trials, same):
    assert trials(same)["trial_id"] == trials("params = { x = 1, lr = 1e-3 }")["trial_id"]


def test_defaults_and_versions_change_the_id_but_a_new_none_does_not(trials):
    original = trials("params.x = 1")["trial_id"]
    assert trials("params.x = 1", code=JOBS.replace("lr: float = 1", "lr: float = 2"))["trial_id"] != original
    assert trials("params.x = 1\nversion = 2")["trial_id"] != original
    assert trials("params.x = 1", code=JOBS.replace("x: int,", "x: int, new: int = None,"))["trial_id"] == original


def test_an_input_file_counts_by_its_contents(trials, project):
    for name, text in (("a.txt", "same"), ("data/b.txt", "same"), ("c.txt", "other")):
        project.write(name, text)
    a, b, c = (trials(f'params = {{ x = 1, file = "{name}" }}') for name in ("a.txt", "data/b.txt", "c.txt"))
    assert a["trial_id"] == b["trial_id"] != c["trial_id"]
    assert b["file"] == ["data/b.txt"]


def test_grids_arms_and_exclusions(trials):
    found = trials("""
        grid = [{ x = { range = [0, 2] }, model.layers = [1, 2] }, { x = [9] }]
        arms = { low = { lr = 0.1 }, plain = {} }
        exclude = [{ x = 0, model.layers = 2 }, { arm = "plain", x = 1 }, { x = 9, lr = 1 }]
    """)
    points = list(zip(found["arm"], found["x"], found["model.layers"], strict=True))
    assert points == [("low", 0, 1), ("plain", 0, 1), ("low", 1, 1), ("low", 1, 2), ("low", 9, 1)]
    assert set(found["model.width"]) == {16}


def test_geomspace_rounds_only_for_integer_parameters(trials):
    assert trials("grid.x = { geomspace = [32, 256, 7] }")["x"] == [32, 45, 64, 91, 128, 181, 256]
    assert trials("params.x = 1\ngrid.lr = { geomspace = [1, 10, 3] }")["lr"] == [1, 3.16227766017, 10]


def test_a_child_has_its_grid_once_for_each_parent(trials):
    text = 'grid.x = [1, 2, 3]\nafter = "b"\n[stages.b]\njob = "jobs:f"\ngrid.x = [1, 2]'
    children, parents = trials(text), trials(text, "b")["trial_id"]
    assert children["trial_parent"] == [parents[0]] * 3 + [parents[1]] * 3
    assert len({*children["trial_id"], *parents}) == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("parms.x = 1", r"stages\.a\.parms: unknown key\. Did you mean 'params'"),
        ("params.x = 1\nresources.gpu = 1", r"resources\.gpu: unknown key\. Did you mean 'gpus'"),
        ("params = { x = 1, model.widht = 2 }", r"params\.model\.widht: .* Did you mean 'model\.width'"),
        ("params.x = 1\nexclude = [{ y = 1 }]", r"exclude\.y: .*no such parameter"),
        ('grid.x = [1, "2"]', r"stages\.a: x: should be a valid integer, but is '2'"),
        ("grid.x = [true]", "valid integer"),
        ("params.x = [1, 2]", "a list under `grid`"),
        ("params.lr = 0.1", "x: is required"),
        ("grid.x = []", r"grid\.x: this axis is empty"),
        ("grid.x = { range = [3, 3] }", r"grid\.x: this axis is empty"),
        ("grid.x = { range = [0, 1.5] }", "takes integers"),
        ("grid.x = { linspace = [0, 1, 2] }", "An axis is a list"),
        ("grid.x = { geomspace = [0, 8, 3] }", "positive numbers"),
        ("grid.x = { range = [0, 9223372036854775807] }", "at most 2,000,000 trials"),
        ("grid.x = [1]\nexclude = [{ x = 1 }]", "no trials"),
        ("grid.x = [1]\narms.b.x = 2", "an arm sets this too"),
        ("params.x = 1\narms = { b = {}, c = { lr = 1 } }", "'b' and 'c' are the same"),
        ('params = { x = 1, file = "nowhere.txt" }', r"nowhere\.txt: No such file"),
        ('params.x = 1\nafter = "z"', r"stages\.a\.after: there is no stage 'z'"),
        ('params.x = 1\nafter = "a"', "wait for itself"),
        ('params.x = 1\nresources.time = "soon"', r"resources\.time: .*\"4h\""),
        ("params.x = 1\nresources.memory = 64", r"resources\.memory: "),
        ("params.x = \n", "not valid TOML.*line 3"),
        ('[stages."../b"]\njob = "jobs:f"', "cannot be a name"),
        ('[stages.b]\njob = "trian"', r"stages\.b\.job: .*Did you mean 'train'"),
        ("grid.x = { uniform = [1, 5] }", r"grid\.x: say how many to draw"),
        ("params.x = 1\nsamples = 3", "samples: nothing is drawn"),
        ("samples = 3\ngrid.x = { uniform = [0.5, 2] }", "two integers"),
        ("samples = 3\ngrid.lr = { loguniform = [0, 1] }", "two positive numbers"),
        ("samples = 3\ngrid.x = { choice = [] }", "at least one value"),
        ("samples = 3_000_000\ngrid.x = { choice = [1] }", "at most 2,000,000"),
        (f'{ASHA}\n[stages.b]\njob = "jobs:f"\nafter = "a"', "leaves nothing to build on"),
        (ASHA.replace("grace", "graze"), r"asha\.graze: unknown key\. Did you mean 'grace'"),
        (ASHA.replace("50", "5"), "Make grace smaller"),
        ('[stages.b]\njob = "jobs:g"', "no function 'g'"),
        ('[stages.b]\njob = "nothing:f"', r"Put nothing\.py in"),
    ],
)
def test_bad_input_names_the_file_the_key_and_the_remedy(trials, settings, message):
    with pytest.raises(BadInput, match=rf"study\.toml: .*{message}"):
        trials(settings)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import not_installed", r"jobs\.py, line 1, with ModuleNotFoundError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def f(:", "SyntaxError"),
        ("def f(x, act=print): ...", "'act' is not plain data"),
        ("class T: ...\ndef f(x: T): ...", "type that a sweep file cannot give"),
    ],
)
def test_a_job_that_cannot_be_used(trials, code, message):
    with pytest.raises(BadInput, match=message):
        trials("params.x = 1", code=code)


@pytest.mark.parametrize(
    ("train", "sketch", "message"),
    [
        ("params.model.width = 50", "", "4 heads cannot split"),
        ("resources.ranks = 3", "", "3 ranks cannot split 8"),
        ('params.regularizer.preset = "tails"', "", "'tail', 'published'"),
        ('params.regularizer = { preset = "tail", cap = 2 }', "", "leaves none of the orders"),
        ('params.data.train = "study.toml"', "", "at least 330 bytes"),
        ("", "params = { n = 32, ratio = 0.5 }", "cannot both be set"),
        ("", "params = { n = 4, d = 8 }", "more than N = 4"),
        ("", "params.layer = 2", "layers are 0 to 1"),
    ],
)
def test_built_in_jobs_refuse_what_could_never_run(trials, train, sketch, message):
    with pytest.raises(BadInput, match=message):
        trials(f'{train}\n[stages.b]\njob = "sketch"\nafter = "a"\n{sketch}', head='[stages.a]\njob = "train"\n')


def test_a_file_saved_on_windows_gives_the_same_trials(trials, project):
    clean = trials("grid.x = [1, 2]\n")
    project.file.write_bytes(project.file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert expand(project.file).trials["a"].to_pydict() == clean
    project.file.write_bytes(STAGE.encode("utf-16"))
    with pytest.raises(BadInput, match="UTF-8"):
        expand(project.file)


def test_draws_follow_their_distributions_and_stay_when_more_are_asked_for(trials):
    axes = "grid.x = { uniform = [1, 4] }\ngrid.lr = { loguniform = [1e-5, 0.1] }\n"
    few, many = (trials(f"samples = {count}\n{axes}") for count in (5, 2000))
    assert many["trial_id"][:5] == few["trial_id"] != trials(f"samples = 5\nsample_seed = 1\n{axes}")["trial_id"]
    assert stats.kstest(np.log10(many["lr"]), stats.uniform(-5, 4).cdf).pvalue > 0.01
    assert set(many["x"]) == {1, 2, 3, 4} and stats.chisquare(np.bincount(many["x"])[1:]).pvalue > 0.01
    share = int(hashlib.sha256(b"0\nlr\n0").hexdigest()[:12], 16) / 2**48
    assert few["lr"][0] == float(f"{1e-5 * 1e4**share:.6g}")

    wider = trials(f"samples = 5\n{axes}grid.model = {{ width = {{ choice = [4, 32] }}, layers = [1, 2] }}")
    assert wider["lr"][::2] == wider["lr"][1::2] == few["lr"] and set(wider["model.width"]) == {4, 32}
