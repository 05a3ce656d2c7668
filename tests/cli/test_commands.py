import json

import pytest
from harness import ON_SLURM, SITE

STUDY = 'stages.train = { job = "train" }\nstages.sketch = { job = "sketch", after = "train" }'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "missing.toml"], "missing.toml: No such file"),
        (["submit", "typo.toml"], "typo.toml: stage: unknown key. Did you mean 'stages'?"),
        (["submit", "study.toml", "--on", "slurm"], "use --on local"),
        (["submit", "study.toml", "--on", "slrum"], "Did you mean 'slurm'?"),
        (["submit", "study.toml", "--on", "slurm", "--site", "missing.toml"], "missing.toml: No such file"),
        (["submit", "study.toml", "--site", SITE], "Add --on slurm"),
        (["submit", "study.toml", "--workers", "0"], "at least 1"),
        (["submit", "study.toml", "--dir", "."], "not a sweep folder, nor empty"),
        (["submit", "study.toml", "--dir", "12:00"], "Choose another --dir"),
        (["status", "future"], "Upgrade sweeplab"),
        *(([name, "."], "not a sweep folder") for name in ("status", "resume", "logs", "cancel", "results", "analyze")),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(project, arguments, message):
    project.write("study.toml", STUDY)
    project.write("typo.toml", STUDY.replace("stages.", "stage."))
    project.write("future/sweep.json", '{"sweeplab_format": 99}')
    before = set(project.root.rglob("*"))
    output = project.run(*arguments, code=2, env={"PATH": "/nowhere"})
    assert message in output and len(output.splitlines()) == 1
    assert set(project.root.rglob("*")) == before


def test_login_node_commands_import_no_torch(project, slurm):
    project.write("study.toml", STUDY)
    project.write("traps/torch.py", "raise SystemExit('torch was imported')")
    held = project.write("site.toml", "sbatch.hold = true")
    env = {"PYTHONPATH": str(project.root / "traps")}
    assert "sweeplab status out" in project.submit(*ON_SLURM[:3], held, env=env)
    status = json.loads(project.run("status", "out", "--json", env=env))
    counts = {"total": 2, "done": 0, "failed": 0, "running": 0, "queued": 2, "blocked": 0, "todo": 0}
    assert counts.items() <= status.items() and status["stages"]["train"] == counts | {"total": 1, "queued": 1}
    for command in ("status", "results", "analyze", "logs", "resume", "cancel"):
        project.run(command, "out", env=env)
    assert project.counts() == {"todo": 2}
