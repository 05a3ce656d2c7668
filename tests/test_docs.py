"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from harness import REPOSITORY

import sweeplab
from sweeplab.jobs import studies

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\(([^)#]+)", text) if not (page.parent / link).exists()] == []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "/nowhere")
    studies.write("custom", tmp_path / "custom.toml")
    for language, example in re.findall(r"^```(python|toml)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(example, {})
        else:
            (tmp_path / "example.toml").write_text(example)
            assert all(stage.new for stage in sweeplab.plan("example.toml").stages.values())
