"""A user's project folder, driven through the installed command."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import sweeplab

REPOSITORY = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("sweeplab"))
SITE = str(REPOSITORY / "slurm" / "local.toml")
ON_SLURM = ("--on", "slurm", "--site", SITE)


def unavailable(reason):
    """Skip for lack of something that CI must have."""
    (pytest.fail if os.environ.get("SWEEPLAB_TEST_NO_SKIPS") else pytest.skip)(reason)


def eventually(condition, seconds=180):
    """The first true value of `condition`. The limit only keeps a broken run from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.2)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def squeue(format="%j"):
    return subprocess.check_output(["squeue", "--noheader", "--array", f"--format={format}"], text=True).split()


class Project:
    def __init__(self, root):
        self.root, self.folder, self.file = root, root / "out", root / "study.toml"
        self.started, self.command = [], COMMAND

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def define(self, code, stages):
        """Write jobs.py and study.toml. The name shows that a user's `jobs` does not clash with ours."""
        self.write("jobs.py", code)
        self.write("study.toml", stages)

    def start(self, *arguments, env=None):
        process = subprocess.Popen(
            [self.command, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.started.append(process)
        return process

    def run(self, *arguments, code=0, env=None):
        process = self.start(*arguments, env=env)
        output, _ = process.communicate(timeout=400)
        assert process.returncode == code, output
        return output

    def submit(self, *options, **expected):
        return self.run("submit", "study.toml", "--dir", "out", *options, **expected)

    def start_submit(self, *options):
        return self.start("submit", "study.toml", "--dir", "out", *options)

    def counts(self, stage=None):
        """The states that have trials, as `status --json` would give them."""
        status = sweeplab.load(self.folder).status().as_dict()
        counts = status["stages"][stage] if stage else status
        states = {s: counts[s] for s in ("done", "failed", "running", "queued", "blocked", "todo") if counts[s]}
        assert sum(states.values()) == counts["total"]
        return states

    def results(self, *arguments, **options):
        return sweeplab.load(self.folder).results(*arguments, **options)

    def processes(self):
        """The live workers, templates and ranks of this project's sweep."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if str(self.folder) in process.environ().get("PYTHONPATH", "") and "python" in process.name():
                    found.append(process)
        return found

    def lines(self, name):
        """What jobs have appended to a file in the project."""
        path = self.root / name
        return path.read_text().splitlines() if path.exists() else []


def tiny_language_model(folder, text):
    """Save an untrained Llama, with a tokenizer made for this text. Returns the size of its vocabulary."""
    import tokenizers
    import torch
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], vocab_size=1000, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=tokenizer.get_vocab_size(), tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return config.vocab_size
