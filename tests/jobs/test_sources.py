"""Data and models by name, from a stand-in for the hub on loopback, and from the user's own files."""

import hashlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import tiny_language_model

from sweeplab.sweep import cache

COMMIT = "0" * 40


@pytest.fixture
def hub(tmp_path):
    """Serves the folder `files` as the hub does, and lists what was asked for in `requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            path = self.path.partition("?")[0].strip("/")
            if path.startswith("api/models/"):
                name = "/".join(path.split("/")[2:4])
                files = {file.name: file.stat().st_size for file in (server.files / name).iterdir()}
                tree = [{"type": "file", "path": file, "size": size, "oid": COMMIT} for file, size in files.items()]
                about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
                body = json.dumps(tree if "/tree/" in path else about).encode()
            elif "/resolve/" not in path:
                self.send_error(404)
                return
            else:
                body = (server.files / path.replace("/resolve/main", "").replace(f"/resolve/{COMMIT}", "")).read_bytes()
            self.send_response(200)
            for header in {
                "Content-Length": len(body),
                "X-Repo-Commit": COMMIT,
                "ETag": hashlib.sha1(body).hexdigest(),
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD, log_message = do_GET, lambda *_: None

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = tmp_path / "hub", []
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def put(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, f"{path}-00000-of-00001.parquet")


def test_named_data_and_models_are_fetched_at_submission_and_prepared_once(project, hub, data, slurm):
    lines = (data / "wikitext-2/valid.txt").read_text().splitlines(keepends=True)
    for split, some in (("train", lines[:300]), ("validation", lines[300:400])):
        put(pa.table({"text": some}), hub.files / "datasets/Salesforce/wikitext/wikitext-2-raw-v1" / split)
    for split, count in (("train", 400), ("test", 300)):
        images = next(pq.ParquetFile(data / f"cifar-10/{split}.parquet").iter_batches(count))
        put(pa.table(images), hub.files / "datasets/uoft-cs/cifar10/plain_text" / split)
    vocabulary = tiny_language_model(hub.files / "someone/tiny", "".join(lines[:300]))
    project.write(
        "study.toml",
        """
        [stages.a]
        job = "train"
        params = { steps = 30, data.valid_size = 512, regularizer.preset = "tail" }
        arms.bytes = { data.train = "wikitext-2", model.kind = "gmlp" }
        arms.tokens = { data.train = "wikitext-2", data.tokenizer = "someone/tiny", model.kind = "cnn" }
        arms.pretrained = { data.train = "wikitext-2", model.pretrained = "someone/tiny", deepspeed.zero_stage = 3 }
        [stages.a.arms.images]
        steps = 150
        model = { kind = "mlp", layers = 1 }
        data = { train = "cifar-10", batch = 64, train_size = 200, noise = { source = 2, target = 5, rate = 1 } }
        """,
    )
    project.write("site.toml", "setup = ['export HF_HUB_OFFLINE=1']\nmax_workers = 1")
    project.submit("--on", "slurm", "--site", "site.toml", env=hub.env)
    requests = len(hub.requests)
    project.run("status", "out", "--watch")
    assert project.counts() == {"done": 4}, project.run("logs", "out")
    assert len(hub.requests) == requests and len(list(project.folder.glob("cache/*"))) == 6

    rows = {row["arm"]: row for row in project.results().iter_rows(named=True)}
    assert all(rows[arm]["valid_loss"] < rows[arm]["first_loss"] for arm in ("bytes", "tokens", "pretrained"))
    assert [rows[arm]["first_loss"] for arm in ("bytes", "tokens")] == pytest.approx(np.log([256, vocabulary]), abs=0.4)
    counts = project.results(table="counts")
    assert dict(counts.group_by("split").agg(pl.col("count").sum()).rows()) == {"train": 200, "test": 300}
    assert set(counts.filter(pl.col("feature") != pl.col("label"))["feature", "label"].rows()) == {(2, 5)}
    right = counts.filter(pl.col("label") == pl.col("prediction"), split="test")["count"].sum()
    assert rows["images"]["accuracy"] == pytest.approx(right / 300) and rows["images"]["train_accuracy"] > 0.95
    assert not rows["images"]["diverged"]


def test_trials_that_start_together_build_a_shared_folder_once(tmp_path):
    built = []

    def build(folder):
        built.append(folder)
        (folder / "file").write_text("whole")

    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: cache.build_once(tmp_path / "name", build), range(8)))
    assert len(built) == 1 and {(folder / "file").read_text() for folder in folders} == {"whole"}


def test_a_builder_that_died_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "STALLED_SECONDS", 0)
    (tmp_path / ".draft-name-0").mkdir()
    assert (cache.build_once(tmp_path / "name", lambda folder: (folder / "file").touch()) / "file").exists()
