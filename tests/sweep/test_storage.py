"""Publishing, the ledger, claims and the conversion of rows, without any worker."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeplab.sweep.claims import Claims
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.ledger import Ledger, Outcome
from sweeplab.sweep.publish import Damaged, parquet_bytes, publish, read_parquet
from sweeplab.sweep.rows import stack, to_rows, to_table


def test_the_first_writer_wins_and_no_draft_is_left(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda writer: publish(tmp_path / "file", str(writer)), range(32)))
    assert won.count(True) == 1
    assert (tmp_path / "file").read_text() == str(won.index(True))
    assert os.listdir(tmp_path) == ["file"]


def test_a_link_that_nfs_repeats_still_counts_as_ours(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    assert publish(tmp_path / "file", "ours")


def test_racing_workers_claim_every_trial_once(tmp_path):
    def work(worker):
        claims = Claims(Folder(tmp_path), 1, "stage")
        return [n for claim in iter(lambda: claims.take(worker, worker + 1, 200), None) for n in range(*claim[1:])]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(n for taken in pool.map(work, range(4)) for n in taken) == list(range(200))


def test_the_first_result_stands_whatever_comes_later(tmp_path):
    ledger = Ledger(Folder(tmp_path))
    ledger.publish([Outcome("t", "failed", error="Boom")], 1, "code")
    ledger.publish([Outcome("t", "first")], 2, "code")
    ledger.publish([Outcome("t", "zombie")], 1, "code")
    assert ledger.refresh().done["t"].submission == 2


def test_a_damaged_part_is_named_and_not_read(tmp_path):
    ledger = Ledger(Folder(tmp_path))
    for trial in "ab":
        ledger.publish([Outcome(trial, "attempt")], 1, "code")
    ledger.part(1).write_bytes(ledger.part(1).read_bytes()[:-100] + bytes(100))
    assert list(ledger.refresh().done) == ["b"]
    assert "000001.parquet" in ledger.damaged[1]


def test_what_jobs_commonly_return():
    returned = {"a": np.float32(0.5), "b": {"c": np.arange(2)}, "trial_id": 7}
    assert to_rows(returned) == [{"a": 0.5, "b.c": [0, 1], "result.trial_id": 7}]
    assert to_rows(None) == to_rows([]) == to_rows(pa.table({"a": []})) == [{}]
    with pytest.raises(TypeError, match="a dict, a list of dicts or a table, not 3"):
        to_rows(3)
    with pytest.raises(TypeError, match="column 'a' holds a object"):
        to_rows({"a": object()})


VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.lists(st.integers(0, 9), max_size=2),
)


@given(st.lists(st.lists(VALUES, min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_value_is_lost_to_a_clash_of_types(batches):
    table = stack([to_table([{"v": value} for value in batch]) for batch in batches])
    assert parquet_bytes(table)
    for original, stored in zip((value for batch in batches for value in batch), table["v"].to_pylist(), strict=True):
        assert stored == original or stored == str(original) or float(stored) == original


@given(st.integers(0, 10**6), st.integers(1, 255))
def test_any_changed_byte_is_noticed(tmp_path_factory, place, change):
    data, path = bytearray(parquet_bytes(pa.table({"crc32:": ["crc32:00000000"]}))), tmp_path_factory.mktemp("f") / "t"
    path.write_bytes(data)
    assert read_parquet(path)["crc32:"].to_pylist() == ["crc32:00000000"]
    data[place % len(data)] ^= change
    path.write_bytes(data)
    with pytest.raises(Damaged):
        read_parquet(path)
