"""Real Ray, in a network namespace with no route out. Each test ends by checking that nothing looked for one."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import walk
from harness import SITE, eventually, is_gone, squeue
from namespace import ADDRESSES, attempts_to_leave

from sweeplab.cluster.ray.isolation import QUIET, private

pytestmark = pytest.mark.xdist_group("ray")
ON_RAY = ("--on", "ray")
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
WHERE = """
    def where(context, x: int):
        names = "HOME SLURMD_NODENAME CUDA_VISIBLE_DEVICES RAY_AUTH_MODE"
        (context.artifacts / str(context.rank)).write_text(" ".join(os.environ.get(n, "-") for n in names.split()))
"""
TRAIN = '[stages.train]\njob = "train"\nparams = { steps = 5, deepspeed.zero_stage = 2, data.valid_size = 64 }\n'


def running(project, part):
    """This project's processes with that in their command line, those of its own Ray included."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if part in " ".join(process.cmdline()) and str(project.folder) in process.environ().get("PYTHONPATH", ""):
                found.append(process)
    return found


def holder(project):
    """The actor whose worker has the trial that waits. Between the two stands setsid."""
    rank = psutil.Process(int((project.root / "holder").read_text()))
    return next(each for each in rank.parents() if each.name() == "setsid").parent()


def ray_of(project):
    """The address and the home of its private Ray."""
    (raylet,) = running(project, "raylet/raylet ")
    address = next(word for word in raylet.cmdline() if word.startswith("--gcs-address="))
    return address.partition("=")[2], Path(raylet.environ()["HOME"])


def test_the_namespace_shows_an_attempt_to_leave(namespace):
    before = attempts_to_leave()
    assert subprocess.run(["bash", "-c", ": >/dev/udp/192.0.2.1/9"], capture_output=True).returncode
    assert attempts_to_leave() == before + 1


def test_a_private_ray_survives_a_killed_actor_and_a_killed_driver(project, sealed):
    walk.define(project)
    command = walk.hold(project, *ON_RAY)
    eventually(lambda: project.counts("a") == {"done": 1, "running": 1, "queued": 1})
    address, home = ray_of(project)
    ours = {process.pid for process in running(project, "")}
    assert {c.laddr.ip for c in psutil.net_connections() if c.pid in ours and c.status == "LISTEN"} <= LOOPBACK

    stranger = [sys.executable, "-c", f"import ray; ray.init({address!r})"]
    refused = subprocess.run(stranger, env=os.environ | QUIET, capture_output=True, text=True)
    assert refused.returncode and "uthentication" in refused.stderr and (home / "token").stat().st_mode & 0o077 == 0

    holder(project).kill()
    eventually(lambda: "1 3" in project.lines("starts"))  # It saved, and Tune started it again.
    running(project, "ray.driver")[0].kill()
    assert "Ray ended before its work did" in command.communicate()[0] and command.returncode == 1
    assert project.counts() == {"done": 1, "todo": 5} and not home.exists()
    eventually(lambda: all(map(is_gone, ours)))

    walk.release(project)
    assert "on ray" in project.run("resume", "out")
    walk.assert_undisturbed(project)
    assert [line for line in project.lines("starts") if line.endswith(" 0")] == ["0 0", "1 0", "2 0"]
    assert not list(project.folder.glob("submissions/*/tune"))


def test_two_sweeps_on_one_host_do_not_meet_and_go_on_with_other_backends(project, other_project, sealed):
    both = project, other_project
    for each in both:
        walk.define(each)
    commands = [walk.hold(each, *ON_RAY) for each in both]
    (first, first_home), (second, second_home) = map(ray_of, both)
    assert first != second and (first_home / "token").read_text() != (second_home / "token").read_text()

    commands[0].send_signal(2)
    assert "sweeplab resume out" in commands[0].communicate()[0]
    eventually(lambda: not running(project, ""))
    for each in both:
        walk.release(each)
    assert commands[1].wait() == 0
    project.run("resume", "out", "--on", "local")
    for each in both:
        walk.assert_undisturbed(each)
    assert "1 3" in project.lines("starts") and len(other_project.lines("starts")) == 3


def test_ray_inside_a_slurm_job(project, sealed, sealed_slurm):
    walk.define(project, resources="nodes = 2")
    where = '[stages.where]\njob = "jobs:where"\ngrid.x = [0]\nresources = { nodes = 2, gpus = 1 }\n'
    project.define(walk.CODE + WHERE, project.file.read_text() + where + TRAIN + "resources.nodes = 2")
    assert walk.hold(project, *ON_RAY, "--site", SITE).wait() == 0 and squeue("%N") == ["n[1-2]"]
    assert len(running(project, "raylet/raylet ")) == 2

    # The warning before the time limit ends Ray too. The workers save, and the job requeues itself.
    subprocess.run(["scancel", "--signal=USR2", *squeue("%i")], check=True)
    eventually(lambda: "1 3" in project.lines("starts"))

    # A Ray node is lost, and what is left cannot hold a trial of two.
    next(each for each in running(project, "raylet/raylet ") if each.environ()["SLURM_NODEID"] == "1").kill()
    eventually(lambda: not squeue() and not running(project, ""), 100)
    assert "Ray has lost nodes" in project.run("status", "out")

    walk.release(project)
    project.run("resume", "out", "--wait")
    walk.assert_undisturbed(project, more=2)
    seen = [path.read_text() for path in sorted(Path(project.results("where")["trial_artifacts"][0]).iterdir())]
    assert sorted(seen) == [f"{Path.home()} {node} 0 -" for node in ("n1", "n2")]
    assert project.results("train", "steps")["step"].to_list() == [1, 2, 3, 4, 5]
    assert "rank 1" in project.run("logs", "out", project.results("train")["trial_id"].item())


NODE = """
import sys
from pathlib import Path
from sweeplab.cluster.ray.node import started
with started(Path.home(), sys.argv[1], {"CPU": 1}, sys.argv[2] or None) as head:
    print(head, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def users_cluster(namespace, tmp_path):
    """Two nodes with addresses of their own, of which the second does not see the folder `unshared`."""
    (unshared := tmp_path / "unshared").mkdir()
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', unshared]
    with contextlib.ExitStack() as closing:
        head, _ = "", closing.enter_context(private("0123456789abcdef"))
        with_home = {name: value for name, value in os.environ.items() if name != "SWEEPLAB_USER_ENVIRONMENT"}
        for address, prefix in zip(ADDRESSES, ([], hiding), strict=True):
            command = [*prefix, sys.executable, "-c", NODE, address, head]
            node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=with_home)
            head = closing.enter_context(node).stdout.readline().strip()
        yield head, unshared


def test_the_users_cluster_is_checked_first_and_then_used(project, users_cluster):
    address, unshared = users_cluster
    walk.define(project, resources="nodes = 2")
    there = (*ON_RAY, "--address", address)
    output = project.run("submit", "study.toml", "--dir", unshared / "out", *there, code=2)
    assert f"nodes on {ADDRESSES[1]} do not see {unshared}" in output and not list(unshared.iterdir())
    project.submit(*there)
    walk.assert_undisturbed(project)
    assert json.loads((project.folder / "submissions/0001.json").read_text())["work"]["b"]["workers"] == 2
    assert attempts_to_leave() == 0

    # Ranks that are not on loopback meet by TCP, and then torch asks the resolver for the names of their nodes.
    project.write("study.toml", TRAIN + "resources.nodes = 2")
    project.submit(*there)
    assert project.results("train", "steps")["step"].to_list() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--address", "127.0.0.1:9"), "Add --on ray"),
        ((*ON_RAY, "--address", "127.0.0.1:9", "--site", SITE), "one of the two"),
        ((*ON_RAY, "--address", "127.0.0.1:9"), "Connection refused"),
        ((*ON_RAY, "--address", "ray://127.0.0.1:9"), "not HOST:PORT"),
    ],
)
def test_bad_addresses(project, sealed, options, message):
    walk.define(project)
    assert message in project.submit(*options, code=2) and not project.folder.exists()
