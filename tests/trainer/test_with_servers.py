"""The script that starts the retriever and the judge, with a mock judge. test_main_ppo.py trains through it."""

import json
import os
import shutil
import subprocess
import sys

import httpx
import pytest

from support import ROOT, mock_vllm, write_rows

TELL = """
import httpx, json, os, sys
seen = {name: os.environ[name] for name in ("RETRIEVER", "JUDGE", "JUDGE_MODEL", "TRAIN_GPUS", "CUDA_VISIBLE_DEVICES")}
for url in (seen["RETRIEVER"] + "/info", seen["JUDGE"]):
    httpx.get(url, trust_env=False).raise_for_status()
print(json.dumps(seen), flush=True)
"""


@pytest.fixture
def start(tmp_path):
    write_rows(tmp_path / "corpus.jsonl", [{"text": "The mentor of Bo is Ki."}])
    variables = {**os.environ, "PATH": mock_vllm.install(tmp_path), "CUDA_VISIBLE_DEVICES": "2,3,4,5,6,7"}
    folders = [folder for folder in variables["PATH"].split(os.pathsep) if not shutil.which("nvcc", path=folder)]
    variables |= {"PATH": os.pathsep.join(folders), "CUDA_HOME": str(tmp_path)}

    def start(*arguments):
        script = [sys.executable, ROOT / "examples/train/with_servers.py", "--corpus", "corpus.jsonl", "--judge", "big"]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*script, *arguments], cwd=tmp_path, env=variables, **output)

    return start


@pytest.mark.parametrize(("ending", "code"), [("sys.exit(3)", 3), ("import time; time.sleep(600)", 143)])
def test_the_command_finds_both_ready_on_its_share_of_the_gpus_and_they_end_with_it(start, tmp_path, ending, code):
    with start("--judge-gpus", "2", sys.executable, "-c", TELL + ending) as script:
        seen = json.loads(next(line for line in script.stdout if line.startswith("{")))
        if code == 143:
            script.terminate()
        assert script.wait() == code
    assert (seen["TRAIN_GPUS"], seen["CUDA_VISIBLE_DEVICES"], seen["JUDGE_MODEL"]) == ("4", "2,3,4,5", "big")
    assert "GPUs 6,7 of 2\nFlashInfer: 0" in next(tmp_path.glob("outputs/servers/judge_*.log")).read_text()
    for url in (seen["RETRIEVER"], seen["JUDGE"]):
        with pytest.raises(httpx.ConnectError):
            httpx.get(url, trust_env=False)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--judge-args=--wrong", "unrecognized arguments: --wrong"), ("--judge-gpus=6", "leave the command none")],
)
def test_a_server_that_cannot_start_ends_it_with_the_cause(start, option, message):
    with start(option, "echo", "trained") as script:
        output = script.stdout.read()
    assert script.returncode == 1 and message in output and "trained" not in output
