"""A folder of each released format opens whole, and its trials keep their ids."""

import shutil
from pathlib import Path

import sweeplab


def test_format_1(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.gz"), tmp_path)
    sweep = sweeplab.load(tmp_path / "out", quiet=True)
    assert (sweep.status().done, sweep.status().failed, sweep.status().blocked) == (6, 1, 1)
    assert sweep.results("a")["x", "total"].rows() == [(0, 0), (2, 8)] and sweep.results("a", "steps").height == 8
    assert sweep.results("sampled")["trial_stopped_step"].to_list() == [None, 1]
    stored = sweep.results()["trial_id", "trial_attempt"]

    (tmp_path / "fixed").touch()
    assert sweeplab.submit(tmp_path / "study.toml", sweep.path, quiet=True).status().done == 8
    assert sweep.results().join(stored, on=stored.columns).height == 6
    assert sweep.results("a")["total", "trial_resumes"].rows() == [(0, 0), (4, 1), (8, 0)]
    assert sweep.results("b")["seen"].to_list() == [0, 4, 8]
