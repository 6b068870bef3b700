"""The stock `lm_eval` command, from a folder outside the checkout."""

import json
import subprocess
import sys
import threading

import pytest

from ragen_tasks.episode import Transcript
from support import BIN, ROOT, read_rows
from support.chat_server import serve
from support.evaluation import evaluate, random_player
from support.policies import sokoban_solver


def test_a_solver_that_reads_only_the_prompt_wins_every_board(tmp_path):
    with serve(sokoban_solver) as server:
        model = ["--model", "local-chat-completions", "--model_args", f"base_url={server.url},num_concurrent=8"]
        settings = ["--metadata", '{"ragen": {"rollouts": 1}}', "--log_samples", "--output_path", "out"]
        words = [BIN / "lm_eval", *model, "--tasks", "ragen_sokoban", *settings]
        run = subprocess.run(words, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
    after_the_table = run.stdout.rpartition("|")[2].strip().splitlines()
    assert after_the_table[0].startswith("ragen_sokoban: success 100.0%")
    [folder] = (tmp_path / "out").iterdir()
    assert after_the_table[-1] == f"To see every episode: ragen-tasks report out/{folder.name} --open"

    [results_file], [samples_file] = tmp_path.rglob("results_*.json"), tmp_path.rglob("samples_*.jsonl")
    scores = json.loads(results_file.read_text())["results"]["ragen_sokoban"]
    assert (scores["success_rate,none"], scores["success_rate_stderr,none"], scores["sample_len"]) == (1, 0, 256)
    transcripts = [Transcript.model_validate_json(t) for row in read_rows(samples_file) for t in row["filtered_resps"]]
    assert [t.instance for t in transcripts] == [str(seed) for seed in range(123, 379)]
    assert sorted(json.dumps(t.context(0)) for t in transcripts) == sorted(
        json.dumps(b["messages"]) for b in server.bodies
    )
    assert sum(len(t.turns[0].actions) for t in transcripts) / 256 == pytest.approx(3.95, abs=0.005)  # optimal length


def test_a_killed_run_resumes_without_paying_again(tmp_path):
    enough, killed = threading.Event(), threading.Event()

    def policy(body):
        if len(server.bodies) > 40 and not killed.is_set():  # in the second turn
            enough.set()
            killed.wait(300)
        return random_player(body)

    with serve(policy) as server:
        options = {"model": "local-chat-completions", "model_args": f"base_url={server.url}"}
        cached = {**options, "use_cache": str(tmp_path / "cache"), "ragen": {"check_server": False}}
        code = f"from support.evaluation import evaluate; evaluate(**{cached})"
        with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT / "tests") as process:
            reached = enough.wait(300)
            process.kill()
        killed.set()
        assert reached
        _, resumed = evaluate(**cached)
        paid = [body["seed"] for body in server.bodies]
        assert resumed == evaluate(**options)[1]
    assert len(paid) - 1 == len(set(paid)) == sum(len(transcript.turns) for transcript in resumed)  # one was in flight
    assert len({transcript.turns[0].reply for transcript in resumed}) == 32


def run_python(code, cwd, python=sys.executable):
    return subprocess.run([python, "-c", code], cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout.split()


def test_starting_python_imports_nothing_of_ours_and_evaluating_needs_no_torch(tmp_path):
    code = (
        "import sys; print('ragen_tasks' in sys.modules, 'lm_eval' in sys.modules)\n"
        "sys.modules.update(torch=None, verl=None, transformers=None); del sys.modules['torch']\n"
        "import ragen_tasks.spec as spec\n"
        "[spec.load_spec(name).open() for name in ('ragen_sokoban', 'agentic_rag_mini')]\n"
        "print('torch' in sys.modules)"
    )
    assert run_python(code, tmp_path) == ["False"] * 3


@pytest.mark.parametrize("first", ["ragen_tasks.harness", "lm_eval.evaluator_utils", "lm_eval.api.task"])
def test_users_tasks_load_whatever_is_imported_first(tmp_path, first):
    (tmp_path / "mine.yaml").write_text("task: mine\nextends: ragen_bandit")
    code = (
        f"import sys; sys.stderr = sys.stdout; import {first}; sys.stderr = sys.__stderr__\n"
        "from lm_eval.tasks import TaskManager\n"
        "print(type(TaskManager(include_defaults=False, include_path='.').load('mine')['tasks']['mine']).__name__)"
    )
    assert run_python(code, tmp_path) == ["MultiTurnTask"]


@pytest.mark.parametrize(
    ("absent", "command", "extra"),
    [
        ("accelerate", "lm_eval --model hf --tasks ragen_bandit", "hf"),
        ("transfer_queue", "verl_ext.cli doctor ext.device=cpu", "train"),
        ("faiss", "verl_ext.cli index .", "hf"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, absent, command, extra):
    (tmp_path / f"{absent}.py").write_text("raise ModuleNotFoundError('No module', name=__name__)")
    run = subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode and f"pip install 'ragen-agent-eval[{extra}]'" in run.stderr.splitlines()[-1], run.stderr
