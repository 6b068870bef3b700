"""The games through the stock `main_ppo`, and from there to `lm_eval`."""

import json
import shutil
import subprocess
import sys
from statistics import fmean, stdev

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ragen_tasks.episode import Transcript
from ragen_tasks.report.runs import read_runs
from ragen_tasks.report.viewer import cards_of
from ragen_tasks.spec import load_spec
from support import ROOT, read_rows
from support.evaluation import evaluate
from support.verl_runs import main_ppo
from verl_ext.cli import main

pytestmark = pytest.mark.slow

GAMES = {"bandit": "bandit", "sokoban": "sokoban", "frozenlake": "frozenlake", "webshop": "webshop_mini"}


@pytest.fixture(scope="module")
def mix(tiny_gamer, tmp_path_factory):
    """Plain StarPO under GRPO on all four games, with a LoRA on two ranks. A worker crashes in the fourth step."""
    folder = tmp_path_factory.mktemp("mix")
    for game, base in GAMES.items():
        limits = "train_size: 2\nmax_turns: 3\nmax_tokens: 32\nmax_context_tokens: 4096\nrollouts: 1\ntemperature: 0"
        memory = "stack" if game == "webshop" else "full"
        (folder / f"{game}.yaml").write_text(f"task: {game}\nextends: ragen_{base}\nmemory: {memory}\n{limits}")
    run = main_ppo(
        folder,
        f"ext.tasks=[{','.join(f'{game}.yaml' for game in GAMES)}]",
        "ext.stabilize=false",
        "algorithm.adv_estimator=grpo",
        f"actor_rollout_ref.model.path={tiny_gamer}",
        "actor_rollout_ref.model.lora_rank=4",
        "actor_rollout_ref.model.lora.merge=true",
        "actor_rollout_ref.actor.optim.lr=2e-3",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "data.train_batch_size=8",
        "data.val_max_samples=16",
        "trainer.n_gpus_per_node=2",
        "trainer.total_training_steps=4",
        "trainer.save_freq=3",
        "trainer.test_freq=3",
        "trainer.default_local_dir=run",
        recipe="starpo",
        FAIL_EPISODES="",
        CRASH_EPISODES="4:0",
    )
    assert 3 in run.steps, run.output
    return run


def stored(run, name, task):
    episodes = map(Transcript.model_validate, read_rows(run.folder / f"run/transcripts/{name}.jsonl"))
    return [episode for episode in episodes if episode.task == task]


def test_every_game_is_trained_on_and_both_servers_follow_the_lora(mix):
    for number in (1, 2, 3):
        step, episodes = mix.steps[number], mix.episodes[number - 1]
        assert {episodes[key]["task"] for key in mix.updates[number - 1]["rows"]} == set(GAMES)
        assert step["ext/logprob_gap_max"] < 1e-3 < step["ext/grad_norm"] and step["ext/failed_episodes"] == 0
    assert any(mix.steps[number]["ext/webshop/pops"] for number in (1, 2, 3))
    assert mix.steps[1]["actor/reward_kl_penalty"] == 0 != mix.steps[3]["actor/reward_kl_penalty"]


def test_the_logged_metrics_are_those_of_the_stored_transcripts(mix):
    step, episodes = mix.steps[3], stored(mix, "train_000003", "sokoban")
    groups = [[episode.score for episode in episodes[start : start + 4]] for start in (0, 4)]
    assert step["ext/sokoban/reward_std"] == pytest.approx(fmean(map(stdev, groups)))
    assert step["ext/reward_std"] == pytest.approx(fmean(step[f"ext/{game}/reward_std"] for game in GAMES))
    assert step["ext/token_entropy"] > 0 < step["ext/rollout_entropy"]
    for game in GAMES:
        validated = stored(mix, "validation_000003", game)
        assert step[f"val/{game}/success_rate"] == sum(episode.success for episode in validated) / 4
        actions = sum(len(turn.actions) for episode in validated for turn in episode.turns if not turn.memory_action)
        assert step[f"val/{game}/response_length"] == actions / 4


def test_the_report_plots_every_step_as_verl_logged_it(mix):
    plots = {plot.name: plot for card in cards_of(read_runs([mix.folder / "run"])) for plot in card.plots}
    for name in ("reward", "token_entropy", "grad_norm", "logprob_gap_max", "largest_pass_tokens"):
        [series] = plots[f"training-{name}"].series
        assert [point.y for point in series.points] == [mix.steps[number][f"ext/{name}"] for number in (1, 2, 3)]


def test_a_crashed_worker_ends_the_run_with_the_cause(mix):
    assert mix.code != 0 and "A worker that plays episodes died" in mix.output


@pytest.fixture(scope="module")
def exported(mix):
    assert main(["export", str(mix.folder / "run"), "--out", str(mix.folder / "model")]) == 0
    return mix.folder / "model"


def test_the_export_of_a_sharded_lora_plays_as_the_trainer_validated(mix, exported):
    changed = 0
    for game in GAMES:
        before, after = (stored(mix, f"validation_{step:06}", game) for step in (0, 3))
        every = [instance["id"] for instance in load_spec(mix.folder / f"{game}.yaml").open().instances("validation")]
        chosen = {game: [every.index(episode.instance) for episode in after]}
        options = {"model_args": f"pretrained={exported}", "device": "cpu", "limit": None, "samples": chosen}
        _, played = evaluate("hf", game, include_path=str(mix.folder), **options)
        assert outcomes(played) == outcomes(after)
        changed += outcomes(before) != outcomes(after)
    assert changed  # so the base weights alone would not have passed


def outcomes(episodes):
    return [(episode.instance, episode.score, [turn.reply for turn in episode.turns]) for episode in episodes]


def test_the_export_keeps_every_bit_unless_asked(mix, exported, tiny_gamer, tmp_path):
    base, trained = (load_file(folder / "model.safetensors") for folder in (tiny_gamer, exported))
    assert base.keys() == trained.keys() and torch.equal(base["model.norm.weight"], trained["model.norm.weight"])
    assert main(["export", str(mix.folder / "run/global_step_3/actor"), "-o", str(tmp_path), "--dtype=bfloat16"]) == 0
    halved = load_file(tmp_path / "model.safetensors")
    assert all(torch.equal(halved[name], weight.bfloat16()) for name, weight in trained.items())
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_lora_that_was_trained_in_bf16_is_exported_in_fp32_and_alone(mix, exported, tiny_gamer, tmp_path):
    folder = shutil.copytree(mix.folder / "run/global_step_3", tmp_path / "global_step_3")
    state = json.loads((folder / "verl_ext.json").read_text())
    (folder / "verl_ext.json").write_text(json.dumps(state | {"dtype": "bfloat16"}))
    assert main(["export", str(folder), "-o", str(tmp_path / "model")]) == 0
    whole, again = (load_file(own / "model.safetensors") for own in (exported, tmp_path / "model"))
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_gamer), tmp_path / "model/adapter")
    merged = adapted.merge_and_unload().state_dict()
    assert all(torch.equal(whole[name], again[name]) and torch.equal(whole[name], merged[name]) for name in whole)


def test_a_checkpoint_of_the_lora_alone_exports_the_same_model(mix, exported, tmp_path):
    folder = shutil.copytree(mix.folder / "run/global_step_3", tmp_path / "global_step_3")
    state = json.loads((folder / "verl_ext.json").read_text())
    for path in folder.glob("actor/model_*.pt"):  # as checkpoint.save_lora_only writes them
        torch.save({name: own for name, own in torch.load(path, weights_only=False).items() if "lora_" in name}, path)
        state["files"][f"actor/{path.name}"] = path.stat().st_size
    (folder / "verl_ext.json").write_text(json.dumps(state))
    assert main(["export", str(folder), "-o", str(tmp_path / "model")]) == 0
    whole, alone = (load_file(own / "model.safetensors") for own in (exported, tmp_path / "model"))
    assert all(torch.equal(whole[name], alone[name]) for name in whole)


def test_export_names_what_is_wrong_and_writes_nothing(mix, exported, tmp_path, capsys):
    cut = shutil.copytree(mix.folder / "run/global_step_3", tmp_path / "global_step_3")
    (cut / "actor/model_world_size_2_rank_1.pt").write_text("")
    new = tmp_path / "new"
    for checkpoint, out, said in [
        (cut, new, "rank_1.pt is missing or cut short"),
        (mix.folder, new, f"Give one of: {mix.folder}/run"),
        (mix.folder / "absent", new, "is not a folder"),
        (mix.folder / "run", exported, "is in use"),
    ]:
        assert main(["export", str(checkpoint), "--out", str(out)]) == 2
        assert said in capsys.readouterr().err and not new.exists()


def test_the_acceptance_script_passes_on_the_cpu_backend(tiny_gamer, tmp_path):
    """StarPO-S under PPO with bi-level GAE and a history window, killed and resumed."""
    overrides = [f"actor_rollout_ref.model.path={tiny_gamer}", "ext.device=cpu", "ext.bi_level_gae=true"]
    overrides.append("actor_rollout_ref.actor.optim.lr=1e-3")
    command = [sys.executable, ROOT / "examples/accept.py", "--out", tmp_path / "trial", *overrides]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("PASS")) == (0, 8), result.stdout + result.stderr
    assert "equals separate passes" in (tmp_path / "trial/doctor.log").read_text()

    killed, resumed = read_rows(tmp_path / "trial/train.jsonl")[2], read_rows(tmp_path / "trial/resume.jsonl")[0]
    assert killed["step"] == resumed["step"] == 3
    for name in ("ext/reward", "ext/grad_norm", "critic/grad_norm", "critic/returns/mean"):
        assert resumed["data"][name] == pytest.approx(killed["data"][name], rel=1e-4)
    assert resumed["data"]["ext/kept_fraction"] == 0.25
