"""The commands of the README and the guides, as written but small, from an installed wheel."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pyarrow.parquet
import pytest

from ragen_tasks import load_task
from ragen_tasks.episode import StopReason
from support import ROOT
from support.chat_server import serve
from support.installed import dependencies, link_dependencies
from support.own_code import played
from support.search import retrieval_server
from support.verl_runs import compose_config
from verl_ext.cli import main

pytestmark = pytest.mark.slow

MAIN_PPO = "python -m verl.trainer.main_ppo"
SMALL = "ext.device=cpu trainer.total_training_steps=1 trainer.val_before_train=false"


def blocks(page, language="bash"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text().replace("\\\n", ""), re.S)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """A wheel built from the sdist, in an environment that has only the dependencies of the extra in $EXTRA."""
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [wheel], [site] = folder.glob("dist/*.whl"), folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", wheel], check=True)
    link_dependencies("ragen-agent-eval", folder / "base")
    link_dependencies("ragen-agent-eval[train]", folder / "train")
    borrow = "import os, sys; sys.path.append(os.path.join(sys.prefix, os.environ['EXTRA']))"
    (site / "borrowed.pth").write_text(borrow)
    return folder


@pytest.fixture
def follow(venv, tmp_path):
    """Runs a block in a folder that holds only examples/, and gives its output."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("*.index"))

    def follow(block, model="", extra="train", **variables):
        script = re.sub(r"(?m)^pip install.*", "", block).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
        script = re.sub(r"(?m)^lm_eval", "python -m lm_eval", script)
        small = f"{SMALL} actor_rollout_ref.model.path={model}"
        script = re.sub(f"(?m)^{MAIN_PPO}.*", lambda line: f"{ROOT}/scripts/local-ray {line[0]} {small}", script)
        env = {**os.environ, "PATH": f"{venv / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": "", "EXTRA": extra}
        run = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env | variables, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    return follow


def test_the_base_install_needs_no_torch():
    assert dependencies("ragen-agent-eval") & {"lm-eval", "torch", "verl", "transformers"} == {"lm-eval"}


def test_the_readme(follow, tiny_gamer):
    output = follow(blocks("README.md")[0], tiny_gamer)
    assert re.search(r"ragen_sokoban.*\n(.*\n)*.*success_floor", output)
    assert re.search(r"step 1/1 +success .* gap ", output)


def test_a_chat_api_from_scores_to_an_entry(follow, tmp_path):
    with serve(lambda body: "<answer>Dragon || Up || Left</answer>") as server:
        follow(blocks("docs/quick-start.md")[0], extra="base", MODEL="/models/mine", URL=server.url)
    entry = json.loads((tmp_path / "outputs/entry/entry.json").read_text())
    assert len(entry["tasks"]) == 4 and entry["tasks"]["ragen_bandit"]["scores"]["success_rate"] == 1
    assert "ragen_webshop" in (tmp_path / "outputs/report.html").read_text()


def test_the_guide_to_evaluation(follow, tmp_path):
    [program] = blocks("docs/evaluate.md", "python")
    (tmp_path / "program.py").write_text(program)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(tmp_path)}
    script = "".join([*blocks("docs/evaluate.md"), "python program.py"]).replace("--limit 16", "--limit 2")
    with serve(lambda body: "<answer>Dragon || Up || Left</answer>") as server:
        output = follow(script, MODEL="mine", URL=server.url, **offline)
    assert "\n1.0\n[{'role': 'user'" in output
    assert re.search(r"dtype: int64\n$", output)
    assert "ragen_sokoban" in (tmp_path / "report.html").read_text()
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"ragen_bandit/success_rate" in log.read_bytes()


def test_the_guide_to_training(tiny_gamer, tmp_path, monkeypatch, capsys):
    """The command is only checked: test_games.py trains such a mix."""
    monkeypatch.chdir(tmp_path)
    [command] = blocks("docs/train.md")
    local = ["ext.device=cpu", f"actor_rollout_ref.model.path={tiny_gamer}"]
    assert main(["doctor", *shlex.split(command.removeprefix(MAIN_PPO)), *local]) == 0
    assert "training instances" in capsys.readouterr().out


def test_the_guide_to_extending(follow, tmp_path, capsys):
    assert "mine is ready" in follow(blocks("docs/extend.md")[0])
    folder = tmp_path / "examples/handbook"
    *definitions, program = blocks("docs/extend.md", "python")
    (folder / "mine.py").write_text("\n".join(definitions))
    handbook, terse = blocks("docs/extend.md", "yaml")[:2]
    keys = ("outcome: mine.py:reward", "agent: mine.py:agent", "memory: mine.py:OnlySearches")
    for text in (handbook, *(terse + key for key in keys[::2]), f"task: a\nextends: agentic_rag_mini\n{keys[1]}"):
        (folder / "mine.yaml").write_text(text)
        task = load_task(folder / "mine.yaml")
        transcript = played(task, ["<search>x</search>", "<answer>x</answer>"], task.instances("validation")[0])
        assert transcript.stop_reason is StopReason.FINISHED
        assert transcript.score == (-0.05 if "outcome" in text else 0)
    exec(program, {})
    assert "TURN_LIMIT" in capsys.readouterr().out


def test_the_reading_example(follow, tiny_agent):
    """The command is only checked: benchmarks/learning trains on such a task."""
    assert blocks("docs/quick-start.md")[1] == "examples/reading/train.sh\n"
    script = (ROOT / "examples/reading/train.sh").read_text().replace('$(dirname "$0")', "examples/reading")
    assert "No fault found" in follow(script.replace(MAIN_PPO, "verl-ext doctor ext.device=cpu"), tiny_agent)


def test_a_task_of_ones_own(follow, tiny_gamer):
    """The two training commands are only checked: test_games.py trains on such files."""
    trial, tiny = blocks("docs/quick-start.md")[2:4]
    script = f"{trial.strip()} actor_rollout_ref.model.path={tiny_gamer}\n{tiny.replace('--steps 100', '--steps 1')}"
    output = follow(script.replace(MAIN_PPO, "verl-ext doctor ext.device=cpu"))
    assert "blackjack is ready" in output and output.count("No fault found") == 2


def test_own_questions_and_documents_from_index_to_score(follow, tiny_agent, tmp_path):
    follow(blocks("docs/quick-start.md")[4], tiny_agent)
    [path] = tmp_path.glob("outputs/handbook/*/results_*.json")
    results = json.loads(path.read_text())
    searched = results["configs"]["handbook"]["metadata"]["ragen"]["resources"]
    assert (searched["corpus"]["passages"], searched["retriever"]["name"]) == (6, "faiss")
    assert results["results"]["handbook"]["sample_len"] == 3


def test_the_command_for_search_r1s_files_and_server(tiny_agent, tmp_path, monkeypatch, capsys):
    row = {"reward_model": {"ground_truth": {"target": ["Bo"]}}}
    (tmp_path / "data/nq_search").mkdir(parents=True)
    for split in ("train", "test"):
        rows = [row | {"prompt": [{"role": "user", "content": f"Who in {split}?"}]}] * 512
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"data/nq_search/{split}.parquet")
    monkeypatch.chdir(tmp_path)
    overrides = shlex.split(blocks("docs/migrate.md")[0].removeprefix(MAIN_PPO))
    with retrieval_server() as server:
        local = ["ext.device=cpu", f"ext.env.retriever={server.url}", f"actor_rollout_ref.model.path={tiny_agent}"]
        assert main(["doctor", *overrides, *local]) == 0
    assert "512 training instances" in capsys.readouterr().out


def test_every_key_that_the_mapping_gives_exists():
    cells = re.findall(r"(?m)^\|.*\|(.*)\|$", (ROOT / "docs/migrate.md").read_text())
    keys = {key for cell in cells for key in re.findall(r"`((?:ext|data|algorithm|actor_rollout_ref)\.[\w.]+)", cell)}
    configs = [compose_config(f"+ext={recipe}", "ext.device=cpu") for recipe in ("starpo", "agentic_rag")]

    def has(node, key):
        first, _, rest = key.partition(".")
        return first in list(node) and (not rest or has(node[first], rest))

    assert len(keys) > 20 and [key for key in keys if not any(has(config, key) for config in configs)] == []
