"""A run that guards itself, with no help from scripts/local-ray, and keeps its keys and its last step."""

import ipaddress
import json
import shutil
import subprocess
import sys

import pytest

from support import write_rows
from support.verl_runs import main_ppo

pytestmark = pytest.mark.slow

REWARD = """
import os
def home(transcript, instance):
    assert os.environ["HOME"].endswith("/home")
    return [None] * len(transcript.turns)
"""


@pytest.fixture(scope="module")
def run(tiny_agent, tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs a network namespace")
    folder = tmp_path_factory.mktemp("safe")
    (folder / "own.py").write_text(REWARD)
    write_rows(folder / "q.jsonl", [{"question": f"Is {i // 2} Bo's mentor?", "answer": "yes"} for i in range(40)])
    write_rows(folder / "corpus.jsonl", [{"title": "Bo", "text": "The mentor of Bo is Ki."}])
    command = [sys.executable, "-m", "verl.trainer.main_ppo", "+ext=agentic_rag", "ext.device=cpu"]
    run = main_ppo(
        folder,
        f"actor_rollout_ref.model.path={tiny_agent}",
        *("data.train_files=q.jsonl", "ext.env.corpus=corpus.jsonl", "ext.max_turns=3", "ext.outcome=judge"),
        "ext.judge={url:'http://127.0.0.1:8000/v1?key=$URL_KEY',model:m}",
        "+ext.rewards.custom.home={function:own.py:home,weight:0.01}",
        *("trainer.total_training_steps=1", "trainer.default_local_dir=run"),
        launcher=["unshare", "-rn", sys.executable, "-m", "support.isolated", *command],
        JUDGE_API_KEY="s3cret-of-the-judge",
        URL_KEY="s3cret-in-the-address",
    )
    assert run.code == 0, run.output
    return run


def test_everything_listens_on_loopback(run):
    listening = json.loads((run.folder / "listening.json").read_text())
    addresses = {place: ipaddress.ip_address(place.split()[0].removeprefix("::ffff:")) for place in listening}
    assert len(addresses) > 8 and [place for place, address in addresses.items() if not address.is_loopback] == []
    assert "the workers share one retriever, at unix:" in run.output


def test_ray_asks_no_cloud_and_the_workers_keep_their_home(run):
    assert (run.folder / "requests.txt").read_text().split() == ["recording"]
    assert run.steps[1]["ext/failed_episodes"] == 0


def test_no_key_is_in_the_output_or_any_file(run):
    files = [path for path in run.folder.rglob("*") if path.is_file()]
    assert "s3cret" not in run.output and [path for path in files if b"s3cret" in path.read_bytes()] == []


def test_a_repeated_question_is_on_one_side_and_the_last_step_is_saved(run):
    assert "36 training instances; 2 for validation" in run.output
    assert "the best validated checkpoint is run/global_step_1." in run.output
