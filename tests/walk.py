"""A small sweep with checkpoints, logged rows, artifacts and children, whose results no fault may change."""

import random

from harness import eventually

STEPS = 6
# While the file `hold` exists, a trial with x = 1 waits in its fourth step, after a checkpoint at its second.
CODE = """
    import os, random, signal, time
    from pathlib import Path

    def walk(context, x: int):
        step, total = 0, 0.0
        if context.last_checkpoint:
            step, total = eval((context.last_checkpoint / "0").read_text())
        if context.rank == 0:
            with open("starts", "a") as file:
                print(x, step, file=file)

        def save():
            with context.checkpoint(step / 6) as folder:
                (folder / str(context.rank)).write_text(repr((step, total)))
                if step == 4 and x == 1 and Path("die in checkpoint").exists():
                    Path("die in checkpoint").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)

        while step < 6:
            while step == 3 and x == 1 and Path("hold").exists():
                if not Path("deaf").exists() and context.should_stop:
                    return save()
                if context.rank == 0 and not Path("held").exists():
                    Path("holder").write_text(str(os.getpid()))
                    Path("held").touch()
                time.sleep(0.02)
            time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
            step += 1
            total += random.Random(100 * x + step).random()
            context.log(step=step, total=total)
            if step % 2 == 0:
                save()
        (context.artifacts / f"total-{context.rank}").write_text(repr(total))
        return {"total": total}

    def double(context):
        return {"double": 2 * float((context.parent_artifacts / "total-0").read_text())}
"""


def define(project, trials=3, resources=""):
    first = f'[stages.a]\njob = "jobs:walk"\ngrid.x = {list(range(trials))}\nresources = {{ {resources} }}\n'
    project.define(CODE, first + '[stages.b]\njob = "jobs:double"\nafter = "a"\n')


def hold(project, *options):
    """Submit, and return the command once trial 1 is waiting."""
    project.write("hold", "")
    command = project.start_submit("--workers", "1", *options)
    eventually((project.root / "held").exists)
    return command


def release(project):
    (project.root / "hold").unlink()


def assert_undisturbed(project, trials=3, more=0):
    steps = []
    for x in range(trials):
        total = 0.0
        for step in range(1, STEPS + 1):
            total += random.Random(100 * x + step).random()
            steps.append((x, step, total))
    totals = [(x, total) for x, step, total in steps if step == STEPS]
    assert project.counts() == {"done": 2 * trials + more}
    assert project.results("a", "steps")["x", "step", "total"].rows() == steps
    assert project.results("a")["x", "total"].rows() == totals
    assert project.results("b")["x", "double"].rows() == [(x, 2 * total) for x, total in totals]
    eventually(lambda: not project.processes())
