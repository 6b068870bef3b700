"""This process plays the raylet. The runs in test_main_ppo.py show that the real one takes forks as workers."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest

from support import ROOT
from verl_ext.cpu.forking import fork_workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")

WORKER = """
import json, os, sys, numpy, slow
seen = dict(pid=os.getpid(), importer=slow.importer, name=__name__, args=sys.argv[2:], folder=os.getcwd())
print(json.dumps({**seen, "rank": os.environ.get("RANK"), "draw": numpy.random.random()}), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "slow.py").write_text("import os, numpy.random\nimporter = os.getpid()")
    (tmp_path / "worker.py").write_text(WORKER)
    processes = []

    def start(*args, module="slow", folder=tmp_path, **variables):
        runtime_env = {}
        with patch.dict(os.environ):
            fork_workers(runtime_env, module)
        command = [*shlex.split(runtime_env["py_executable"]), tmp_path / "worker.py", f"--raylet-name={sockets}/r"]
        env = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
        started = subprocess.Popen([*command, *args], stdin=-1, stdout=-1, env=env, cwd=folder)
        seen = json.loads(started.stdout.readline())
        processes.extend(map(psutil.Process, {started.pid, seen["importer"]}))
        return started, seen

    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short
        yield start
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_workers_share_one_import_and_nothing_else(start, tmp_path):
    (_, first), (_, second) = start("a b", RANK="0"), start("c", folder=tmp_path.parent)
    assert first["importer"] == second["importer"] not in (first["pid"], second["pid"])
    assert [(seen["name"], seen["args"], seen["rank"], seen["folder"]) for seen in (first, second)] == [
        ("__main__", ["a b"], "0", str(tmp_path)),
        ("__main__", ["c"], None, str(tmp_path.parent)),
    ]
    assert first["draw"] != second["draw"]


def test_a_worker_and_its_stand_in_end_together(start):
    stand_in, seen = start()
    worker = psutil.Process(seen["pid"])
    stand_in.kill()
    worker.wait(30)

    stand_in, seen = start()
    psutil.Process(seen["pid"]).kill()
    stand_in.wait(30)


def test_without_a_template_a_worker_starts_the_plain_way(start):
    started, seen = start(module="no_such_module")
    assert seen["pid"] == seen["importer"] == started.pid


def test_a_users_own_executable_stays():
    runtime_env = {"py_executable": "uv run"}
    fork_workers(runtime_env)
    assert runtime_env == {"py_executable": "uv run"}
