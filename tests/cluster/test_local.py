import json
import os
import signal

import pytest
from harness import eventually, is_gone

import sweeplab

# Counts to 5, and waits at 3 for the file `go`.
COUNTER = """
    import os, time
    from pathlib import Path

    def count(context, x: int):
        start = int((context.last_checkpoint / "n").read_text()) if context.last_checkpoint else 0
        for n in range(start + 1, 6):
            context.log(step=n)
            (context.artifacts / f"{n}.txt").touch()
            if n == 2:
                with context.checkpoint() as folder:
                    (folder / "n").write_text("2")
            if n == 3 and x > 0:
                context.should_stop
                with open("waiting", "a") as file:
                    print(os.getpid(), file=file)
                while not Path("go").exists():
                    if context.should_stop:
                        with context.checkpoint() as folder:
                            (folder / "n").write_text("3")
                        return {"start": -1}
                    time.sleep(0.02)
        return {"start": start}
"""
COUNTING = '[stages.a]\njob = "jobs:count"\ngrid.x = [0, 1, 2]'


def start_counting(project):
    project.define(COUNTER, COUNTING)
    command = project.start_submit("--workers", "1")
    pid = int(eventually(lambda: project.lines("waiting"))[0])
    eventually(lambda: project.counts() == {"done": 1, "running": 1, "queued": 1})
    return command, pid


def finish_counting(project, start):
    project.write("go", "")
    assert "2 of a (1 at a time)" in project.run("resume", "out")
    results = project.results()
    assert results["start"].to_list() == [0, start, 0]
    assert project.results(table="steps")["step"].to_list() == [1, 2, 3, 4, 5] * 3
    assert [len(os.listdir(path)) for path in results["trial_artifacts"]] == [5, 5, 5]
    assert not os.listdir(project.folder / "checkpoints")


@pytest.mark.parametrize("how", ["Ctrl-C", "cancel", "kill -9 of the command"])
def test_a_stopped_sweep_continues_from_where_it_was(project, how):
    command, pid = start_counting(project)
    if how == "cancel":
        project.run("cancel", "out")
    else:
        command.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
    output, _ = command.communicate()
    if how != "kill -9 of the command":
        assert command.returncode == 1 and "sweeplab resume out" in output and "Traceback" not in output
    eventually(lambda: is_gone(pid) and project.counts() == {"done": 1, "todo": 2})
    finish_counting(project, start=3)


def test_a_killed_worker_leaves_no_process_and_loses_only_what_followed_the_checkpoint(project):
    command, pid = start_counting(project)
    os.kill(json.loads((project.folder / "submissions/0001/workers/a/0.json").read_text())["pid"], signal.SIGKILL)
    assert command.wait() == 1
    eventually(lambda: is_gone(pid))
    finish_counting(project, start=2)


def test_a_second_command_waits_and_runs_nothing_twice(project):
    first, _ = start_counting(project)
    second = project.start("resume", "out")
    assert "Nothing to submit" in second.stdout.readline()
    project.write("go", "")
    assert (first.wait(), second.wait(), len(project.lines("waiting"))) == (0, 0, 2)


def test_commands_that_start_together_run_each_trial_once(project):
    code = "def f(x: int):\n    with open('ran', 'a') as file:\n        print(x, file=file)"
    project.define(code, '[stages.a]\njob = "jobs:f"\ngrid.x = { range = [0, 50] }')
    commands = [project.start_submit() for _ in range(3)]
    assert [command.wait() for command in commands] == [0, 0, 0]
    assert sorted(map(int, project.lines("ran"))) == list(range(50))


def test_ctrl_c_ends_a_trial_that_does_not_listen_and_what_it_started(project):
    code = "import subprocess\ndef f(): subprocess.run('echo $$ > pid; exec sleep 600', shell=True)"
    project.define(code, '[stages.a]\njob = "jobs:f"')
    command = project.start_submit()
    pid = int(eventually(lambda: project.lines("pid"))[0])
    command.send_signal(signal.SIGINT)
    assert command.wait() == 1 and project.counts() == {"todo": 1}
    eventually(lambda: is_gone(pid))


def test_each_kind_of_failure_costs_one_trial_and_resume_uses_the_fix(project):
    code = """
        import ctypes, os, sys, time

        def f(how: str):
            print("about to", how)
            if how == "raise":
                raise ValueError("a bad value")
            if how == "segfault":
                ctypes.string_at(0)
            if how == "hang":
                time.sleep(600)
            if how == "exit":
                sys.exit(0)
            if how == "vanish":
                os._exit(3)
            if how == "kill":
                os.kill(os.getpid(), 9)
            return "nonsense" if how == "return" else {"fixed": False}

        def g():
            return {}
    """
    project.define(
        code,
        """
        [stages.a]
        job = "jobs:f"
        grid.how = ["work", "raise", "segfault", "hang", "exit", "vanish", "kill", "return", "work too"]
        resources.time = "3s"
        [stages.b]
        job = "jobs:g"
        after = "a"
        """,
    )
    project.submit(code=1)
    assert (project.counts("a"), project.counts("b")) == ({"done": 2, "failed": 7}, {"done": 2, "blocked": 7})
    causes = sweeplab.load(project.folder).status().failures
    expected = ["ValueError: a bad value", "SIGSEGV", "time of 3s", "SystemExit", "status 3", "SIGKILL", "'nonsense'"]
    assert all(text in cause.error for text, cause in zip(expected, causes, strict=True))
    raised = project.run("logs", "out", causes[0].example[:8])
    assert "about to raise" in raised and 'raise ValueError("a bad value")' in raised and "segfault" not in raised
    overview = project.run("logs", "out")
    assert "Traceback" in overview and "in string_at" in overview and "SIGSEGV" in overview
    assert "7 of the 9 trials of a have no result (7 failed)" in project.run("results", "out")

    project.write("jobs.py", "def f(how: str): return {'fixed': True}\ndef g(): return {}")
    assert "The code has changed" in project.run("resume", "out")
    assert project.results("a")["fixed"].to_list() == [False, *[True] * 7, False]
    assert project.counts() == {"done": 18}
    assert "2 versions of the code" in project.run("analyze", "out")


def test_trials_import_the_copy_and_notice_a_changed_input(project):
    code = """
        from pathlib import Path

        def edit():
            Path("lib/value.py").write_text("VALUE = 'edited'")
            Path("data.txt").write_text("edited!")

        def read(file: Path | None = None):
            import sweeplab
            from lib.value import VALUE

            return {"value": VALUE, "ours": sweeplab.__file__, "text": file and file.read_text()}
    """
    project.write("lib/value.py", "VALUE = 'original'")
    project.write("data.txt", "original")
    project.write("random.py", "raise SystemExit('a script that merely lies here')")
    project.define(
        code,
        """
        stages.a = { job = "jobs:edit" }
        stages.b = { job = "jobs:read", after = "a", arms = { bare = {}, file = { file = "data.txt" } } }
        """,
    )
    assert "data.txt is missing or has changed" in project.submit(code=1)
    assert project.results("b")["value"].item() == "original"
    assert project.results("b")["ours"].item().startswith(str(project.folder))
    assert "has changed" in project.run("resume", "out", code=2)
    project.write("data.txt", "original")
    project.run("resume", "out")
    assert project.results("b")["text"].to_list() == [None, "original"]


def test_jobs_run_as_they_would_in_a_script(project):
    code = """
        import dataclasses, enum, multiprocessing, os, subprocess, sys
        from pathlib import Path

        class Colour(enum.Enum):
            RED = "red"

        @dataclasses.dataclass
        class Data:
            file: Path

        def f(colour: Colour, data: Data, limit: float, betas=(0.9, 0.99), **more):
            assert (colour, betas, limit, more) == (Colour.RED, (0.9, 0.99), float("inf"), {"extra": 1})
            with multiprocessing.Pool(1) as pool:
                doubled = pool.map(abs, [-2])
            subprocess.run([sys.executable, data.file], check=True)
            return {"doubled": doubled, "threads": os.environ["OMP_NUM_THREADS"]}
    """
    project.write("script.py", "import jobs")
    params = 'params = { colour = "red", data.file = "script.py", limit = inf, extra = 1 }'
    project.define(code, f'[stages.a]\njob = "jobs:f"\n{params}\nresources.cpus = 2')
    project.submit()
    assert project.results()["doubled", "threads"].row(0) == ([2], "2")


def test_one_failing_rank_ends_the_others(project):
    code = "import time\ndef f(context, bad: int):\n    1 / (context.rank - bad)\n    time.sleep(600 * (bad == 1))"
    project.define(code, '[stages.a]\njob = "jobs:f"\ngrid.bad = [1, 9]\nresources.ranks = 2')
    assert "ZeroDivisionError" in project.submit(code=1)
    assert project.counts() == {"done": 1, "failed": 1}


def test_trials_get_their_own_gpus(project):
    code = "import os\ndef f(x: int): return {'gpus': os.environ['CUDA_VISIBLE_DEVICES']}"
    project.define(code, '[stages.a]\njob = "jobs:f"\ngrid.x = [1, 2]\nresources.gpus = 2')
    assert "needs 2 GPUs, and this machine has 1" in project.submit(code=2, env={"CUDA_VISIBLE_DEVICES": "0"})
    project.submit("--workers", "8", env={"CUDA_VISIBLE_DEVICES": "4,5,6,7,8"})
    assert project.results()["gpus"].to_list() == ["4,5", "6,7"]


def test_files_do_not_grow_with_trials_and_a_trial_in_two_stages_runs_once(project):
    stage = '[stages.{}]\njob = "jobs:f"\ngrid.x = {{ range = {} }}\n'
    project.define("def f(x: int): return {'y': x * x}", stage.format("a", [0, 3000]) + stage.format("b", [2999, 3001]))
    assert "1 of b" in project.submit()
    assert project.results("a")["y"].to_list() == [x * x for x in range(3000)]
    assert project.results("b")["trial_attempt"][0] == project.results("a")["trial_attempt"][-1]
    assert len([path for path in project.folder.rglob("*") if "code" not in path.parts]) < 100


def test_work_started_on_another_machine_is_unknown_until_it_is_cancelled(project):
    command, pid = start_counting(project)
    command.kill()
    eventually(lambda: is_gone(pid) and "todo" in project.counts())
    path = project.folder / "submissions/0001.json"
    record = json.loads(path.read_text())
    record["submitter"]["host"] = "another-login-node"
    path.write_text(json.dumps(record))
    assert "another-login-node" in project.run("status", "out")
    assert "sweeplab cancel out" in project.run("resume", "out", code=2)
    assert "Not confirmed" in project.run("cancel", "out")
    finish_counting(project, start=3)
