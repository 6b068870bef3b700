"""A checkpoint resumes only the run that made it."""

import re
import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from ragen_tasks.errors import InputError
from support import ROOT, write_rows
from support.verl_runs import compose_config
from verl_ext.config.view import RunConfig
from verl_ext.trainer.checkpoints import manifest
from verl_ext.trainer.checkpoints.identity import RunIdentity
from verl_ext.trainer.dataset import TaskDataset, close_tasks
from verl_ext.trainer.launch.resuming import Finished, settle_steps

ACTOR = "actor_rollout_ref.actor"
OLD = manifest.CheckpointState.model_validate_json((ROOT / "tests/releases/0.1.0/verl_ext.json").read_text())


def write_questions(answer="a"):
    write_rows(Path("q.jsonl"), [{"question": f"Q{i}?", "answer": answer} for i in range(20)])


@pytest.fixture(scope="module")
def main_run():
    files = ["data.train_files=q.jsonl", "ext.env.corpus=corpus.jsonl", "reward.custom_reward_function.path=mine.py"]
    config = compose_config("+ext=agentic_rag", "ext.device=cpu", "trainer.default_local_dir=run", *files)
    config.data.max_response_length = 9999  # or every start would work it out again
    config.actor_rollout_ref.rollout.val_kwargs.temperature = 0
    return config


@pytest.fixture
def start(main_run, tmp_path, monkeypatch):
    """Starts again in the folder of a run that has taken its three steps. Gives the config, and what it says."""
    monkeypatch.chdir(tmp_path)
    write_questions()
    write_rows(tmp_path / "corpus.jsonl", [{"text": "text"}])
    (tmp_path / "mine.py").write_text("def compute_score(**_): return 1")

    def opened(overrides):
        close_tasks()
        config = RunConfig(OmegaConf.merge(main_run, OmegaConf.from_dotlist(overrides.split())))
        return config, TaskDataset(config.data.train_files, config.data)

    def start(overrides=""):
        config, dataset = opened(overrides)
        return config, "\n".join(settle_steps(config, dataset))

    config, dataset = opened("")
    run = RunIdentity.of(config, dataset)
    manifest.begin(folder := tmp_path / "run/global_step_3")
    manifest.commit(folder, OLD.model_copy(update={"step": 3, "run": run, "files": {}}))
    return start


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("ext.rejection.rule=none", "ext.rejection.rule upper_bound, not none"),
        ("data.seed=1", "data.seed 0, not 1"),
        ("actor_rollout_ref.rollout.seed=1", "actor_rollout_ref.rollout.seed 42, not 1"),
        ("algorithm.adv_estimator=rloo", "algorithm.adv_estimator grpo, not rloo"),
        (f"{ACTOR}.optim.lr=0.1", f"{ACTOR}.optim.lr 1e-06, not 0.1"),
        ("ext.rewards.memory=0", "ext.rewards.memory 0.2, not 0"),
        ("ext.env.top_k=1", "ext.env.top_k of agentic_rag_mini 3, not 1"),
        ("ext.pop_mask=off", "ext.pop_mask on, not off"),
        ("trainer.v1.trainer_mode=colocate_async", "trainer.v1.colocate_async.num_warmup_batches null, not 1"),
        ("distillation.enabled=true", "distillation.enabled null, not True"),
    ],
)
def test_an_ablation_is_refused_with_the_keys_that_differ(start, override, named):
    with pytest.raises(InputError, match=re.escape(named) + "(?s:.*)trainer.experiment_name"):
        start(override)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda folder: write_questions("b"), "data.train_files"),
        (lambda folder: write_rows(folder / "corpus.jsonl", [{"text": "other text"}]), "corpus.digest"),
        (lambda folder: (folder / "mine.py").write_text("# edited"), "reward.custom_reward_function.path"),
    ],
)
def test_a_file_that_has_changed_under_its_name_is_noticed(start, tmp_path, edit, named):
    edit(tmp_path)
    with pytest.raises(InputError, match=named):
        start()


def test_the_same_run_says_that_it_has_nothing_left_to_do(start):
    with pytest.raises(Finished, match="is at step 3"):
        start()
    assert "resuming from" in start("trainer.val_only=true")[1]


def test_a_run_goes_on_for_longer_elsewhere_and_with_other_logs_and_memory_settings(start, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_suffix(".moved")))
    _, said = start(
        "trainer.total_training_steps=5 trainer.test_freq=1 trainer.logger=[file] data.val_max_samples=1 "
        f"{ACTOR}.ppo_max_token_len_per_gpu=99 {ACTOR}.fsdp_config.param_offload=true ext.hang_seconds=9 "
        "ext.pop_mask=replay actor_rollout_ref.rollout.gpu_memory_utilization=0.1"
    )
    assert "resuming from" in said and "2 steps" in said and "WARNING" not in said


def test_a_named_checkpoint_goes_on_with_other_settings_and_they_take_effect(start):
    named = f"trainer.resume_mode=resume_path trainer.resume_from_path=run/global_step_3 {ACTOR}.optim.lr=0.1"
    config, said = start(f"{named} trainer.total_training_steps=5")
    assert "optim.lr 1e-06, not 0.1" in said
    assert config.actor.checkpoint.load_contents == ["model"]  # the saved optimizer has the old rate
    with pytest.raises(InputError, match="nothing is left to do"):
        start(named)


def test_a_checkpoint_of_0_1_0_resumes_with_a_warning_and_is_never_pruned(start, tmp_path):
    folder = tmp_path / "run/global_step_3"
    state = manifest.read_state(folder)
    manifest.commit(folder, state.model_copy(update={"run": state.run.model_copy(update={"settings": None})}))
    assert "WARNING: it was saved without its settings" in start("trainer.total_training_steps=5")[1]
    with pytest.raises(InputError, match="nothing is left to do"):  # it may be an ablation, so this is no success
        start("data.seed=1")
    for step in (3, 4, 5):
        (later := tmp_path / f"run/global_step_{step}/actor").mkdir(parents=True)
        if step > 3:
            manifest.commit(later.parent, state.model_copy(update={"saved_at": state.saved_at + step}))
    manifest.prune(tmp_path / "run", state.run, "actor", keep=1)
    assert sorted(path.parent.name[-1] for path in tmp_path.glob("run/*/actor")) == ["3", "5"]
