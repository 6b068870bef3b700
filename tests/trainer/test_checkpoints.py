"""Which checkpoint a run goes on from, whenever it was killed."""

import itertools
import json
from functools import cache
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from ragen_tasks.errors import InputError
from ragen_tasks.metrics import TokenTotals
from support.trainers import make_trainer
from support.verl_runs import compose_config
from verl_ext.trainer.checkpoints import manifest


class Killed(BaseException):
    pass


@cache
def composed(*overrides):
    config = compose_config("+ext=starpo", "ext.device=cpu", "data.train_batch_size=2", *overrides)
    OmegaConf.resolve(config)
    return config


class Weights:
    """Stands for a worker group. Its weights are one number."""

    def __init__(self, tick):
        self.value, self._tick = 0, tick

    def save_checkpoint(self, folder, remote, step, max_ckpt_to_keep):
        assert max_ckpt_to_keep is None  # verl's workers would delete too early
        path = Path(folder, "model_rank_0.pt")
        path.parent.mkdir(exist_ok=True)
        for text in ("", f"{self.value:04}"):
            self._tick()
            path.write_text(text)

    def load_checkpoint(self, local_path, del_local_after_load):
        self.value = int(Path(local_path, "model_rank_0.pt").read_text())


def trainer(folder, *overrides, tick=lambda: None, instances=7):
    """verl's own saving, loading and data order around ours, with no models."""
    config = composed(*overrides).copy()
    config.trainer.default_local_dir = str(folder)
    config.trainer.checkpoint_callback_class = "support.trainers.UsersCallback"
    own = make_trainer(config)
    own.tokenizer = own.processor = None
    own.actor_rollout_wg, own.critic_wg = Weights(tick), Weights(tick)
    own.after_saving = lambda **_: tick()
    rows = [{"index": i, "raw_prompt": ""} for i in range(instances)]
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("verl.trainer.ppo.v1.trainer_base.create_rl_dataset", lambda *args, **kwargs: rows)
        own._init_dataloader()
    own._load_checkpoint()
    return own


def train(own, until):
    """The instances of each step. Every step is saved."""
    drawn = {}
    while own.global_steps < until:
        own.global_steps += 1
        drawn[own.global_steps] = [int(index) for index in own._fetch_one_gen_batch()["index"]]
        own.actor_rollout_wg.value = own.critic_wg.value = own.global_steps
        own._save_checkpoint()
    return drawn


def test_a_kill_at_any_moment_loses_at_most_the_step_being_saved(tmp_path, monkeypatch):
    keep_one = ("trainer.max_actor_ckpt_to_keep=1", "trainer.max_critic_ckpt_to_keep=1")
    unbroken = train(trainer(tmp_path / "unbroken"), 7)  # three steps an epoch
    commit, resumed_at = manifest.commit, set()
    for moment in [*range(12), 17, 18]:  # six moments a step; 17 and 18 lie at the end of an epoch
        ticks, folder = itertools.count(), tmp_path / str(moment)

        def tick(ticks=ticks, moment=moment):
            if next(ticks) == moment:
                raise Killed

        monkeypatch.setattr(manifest, "commit", lambda *args, tick=tick: tick() or commit(*args))
        with pytest.raises(Killed):
            train(trainer(folder, *keep_one, tick=tick), 7)
        again = trainer(folder, *keep_one)
        step = again.global_steps
        assert step == (moment + 1) // 6 == again.actor_rollout_wg.value == again.critic_wg.value
        assert train(again, 7) == {later: unbroken[later] for later in range(step + 1, 8)}
        assert [path.parent.name for path in folder.glob("*/actor")] == ["global_step_7"]
        resumed_at.add(step)
    assert resumed_at == {0, 1, 2, 3}


def test_the_data_order_survives_a_restart_after_every_step(tmp_path):
    restarted = {step: train(trainer(tmp_path / "restarted"), step)[step] for step in range(1, 11)}
    assert restarted == train(trainer(tmp_path / "unbroken"), 10)


@pytest.mark.parametrize(("marker", "step"), [("", 3), ("2", 2), ("\ufeff2\r\n", 2), ("9", 3), (None, 3)])
def test_verls_marker_is_followed_where_it_names_a_whole_checkpoint(tmp_path, marker, step):
    train(trainer(tmp_path), 3)
    tracker = tmp_path / manifest.TRACKER
    tracker.unlink() if marker is None else tracker.write_text(marker)
    assert trainer(tmp_path).global_steps == step


def test_a_damaged_checkpoint_is_passed_over_but_never_for_a_silent_new_start(tmp_path, caplog):
    train(trainer(tmp_path), 2)
    (tmp_path / "global_step_2/critic/model_rank_0.pt").write_text("0")
    assert trainer(tmp_path).global_steps == 1 and "critic/model_rank_0.pt is missing or cut short" in caplog.text
    named = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/global_step_2"]
    with pytest.raises(InputError, match="cut short"):
        trainer(tmp_path, *named)
    (tmp_path / "global_step_1/data.pt").unlink()
    with pytest.raises(InputError, match="none is a whole one"):
        trainer(tmp_path)


def test_stock_verls_checkpoints_are_not_overwritten(tmp_path):
    (tmp_path / "global_step_5/actor").mkdir(parents=True)
    (tmp_path / manifest.TRACKER).write_text("5")
    with pytest.raises(InputError, match="experiment_name"):
        trainer(tmp_path)


def test_another_run_in_the_same_folder_is_refused_unless_its_checkpoint_is_named(tmp_path):
    train(trainer(tmp_path), 1)
    bandit = "ext.tasks=[ragen_bandit]"
    with pytest.raises(InputError, match=r"tasks \['ragen_sokoban'\], not \['ragen_bandit'\]"):
        trainer(tmp_path, bandit)
    named = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/global_step_1"]
    moved_on = trainer(tmp_path / "next", bandit, *named, instances=20)
    assert train(moved_on, 2)[2] == train(trainer(tmp_path / "new", instances=20), 1)[1]
    with pytest.raises(InputError, match="ranks 1, not 2"):
        trainer(tmp_path, "trainer.n_gpus_per_node=2", *named)


def test_the_warnings_the_token_totals_and_an_adaptive_kl_coefficient_go_on(tmp_path):
    adaptive = ("ext.stabilize=false", "algorithm.kl_ctrl.type=adaptive")
    first = trainer(tmp_path, *adaptive)
    first.kl_ctrl_in_reward.value = 0.25
    first.reporter.health.observe({"ext/reward_std": 3.0}, first.settings)
    first.reporter.tokens.training = TokenTotals(output_tokens=7)
    train(first, 1)
    again = trainer(tmp_path, *adaptive)
    assert (again.kl_ctrl_in_reward.value, again.reporter.health.first) == (0.25, {"reward_std": [3.0]})
    assert again.reporter.tokens.training.output_tokens == 7


def test_the_users_callback_sees_a_complete_checkpoint_before_older_ones_go(tmp_path):
    own, seen = trainer(tmp_path, "+trainer.remove_previous_ckpt_in_save=true"), []

    def note(global_step, checkpoint_dir, async_save):
        seen.append((global_step, manifest.read_state(Path(checkpoint_dir)).step, len(list(tmp_path.glob("*/actor")))))

    own.after_saving = note
    train(own, 3)
    assert seen == [(1, 1, 1), (2, 2, 2), (3, 3, 2)]


def test_a_later_format_is_refused(tmp_path):
    train(trainer(tmp_path), 1)
    path = tmp_path / "global_step_1" / manifest.STATE
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="later release"):
        trainer(tmp_path)


def test_the_best_validated_checkpoint_outlasts_later_ones_and_a_restart(tmp_path):
    for step, success in enumerate([0.2, 0.7, 0.3, 0.1, 0.0], start=1):
        train(own := trainer(tmp_path), step)
        own.checkpointer.validated(step, {"val/a/success_rate": success, "val/a/reward": step})
    assert sorted(path.parent.name[-1] for path in tmp_path.glob("*/actor")) == ["2", "4", "5"]
    assert manifest.read_state(tmp_path / "global_step_2").step == 2


def test_a_complete_checkpoint_is_never_overwritten(tmp_path):
    train(trainer(tmp_path), 1)
    anew = trainer(tmp_path, "trainer.resume_mode=disable")
    with pytest.raises(InputError, match="is not overwritten"):
        train(anew, 1)
    assert trainer(tmp_path).global_steps == 1
