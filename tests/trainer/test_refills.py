"""DAPO's filter in verl's own replay buffer, with a dict in the place of its store."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import transfer_queue as tq

from ragen_tasks.episode import StopReason, Transcript, Turn
from support.trainers import make_trainer
from support.verl_runs import compose_config
from verl_ext.trainer import trainer
from verl_ext.trainer.rollout.records import EpisodeRecord

MIXED, WRONG, DOWN = [1, 0, 1, 0], [0] * 4, [None] * 4  # None is a failed episode


@pytest.fixture
def step(monkeypatch, tmp_path):
    """Plays one step of two instances. Each group that verl asks for has the next of these rewards."""

    def step(groups, *overrides):
        dapo = [
            "algorithm.filter_groups.enable=true",
            "data.train_batch_size=2",
            f"trainer.default_local_dir={tmp_path}",
        ]
        own = make_trainer(compose_config("+ext=starpo", "ext.device=cpu", *dapo, *overrides))
        tags, records, script = {}, {}, enumerate(groups)

        def play(count):
            for index, rewards in itertools.islice(script, count):
                tags[f"g{index}"] = {"is_prompt": True, "status": "finished", "global_steps": 1}
                for sample, reward in enumerate(rewards):
                    turn = Turn(reply="", kept="", well_formed=True, reward=reward or 0)
                    episode = Transcript(task="t", instance=str(index), rollout=sample, prompt="", turns=[turn])
                    episode.success = reward == 1
                    if reward is None:
                        episode.stop_reason, episode.failure = StopReason.FAILED, "the retriever is down"
                    tags[key := f"g{index}_{sample}_0"] = {}
                    records[key] = EpisodeRecord(transcript=episode, index=index, sample=sample)

        def get(keys, partition_id, select_fields):
            scores = [records[key].transcript.score for key in keys]
            figures = [{} if records[key].failure else {"acc": score} for key, score in zip(keys, scores, strict=True)]
            return {"rm_scores": torch.tensor(scores), "extra_fields": [{"reward_extra_info": f} for f in figures]}

        monkeypatch.setattr(tq, "kv_list", lambda: {"train": dict(tags)})
        monkeypatch.setattr(tq, "kv_batch_get", get)
        monkeypatch.setattr(tq, "kv_clear", lambda keys, partition_id: [tags.pop(key) for key in keys])
        monkeypatch.setattr(trainer, "read_records", lambda batch: {key: records[key] for key in batch.keys})
        own.replay_buffer.refill_fn = play
        own.heartbeat = SimpleNamespace(check=lambda: pytest.fail("it waits for episodes that will not come"))
        play(2)
        batch, metrics = own.replay_buffer.sample(global_steps=1, partition_id="train", batch_size=2)
        own.reporter.report_step(1, 1, 0.0, metrics)
        assert set(tags) == set(batch.keys)  # nothing is left behind in the store
        return sorted({key.split("_")[0] for key in batch.keys}), len(batch.keys), metrics

    return step


@pytest.mark.parametrize("metric", ["reward", "acc"])
def test_a_failed_episode_is_no_reward_of_zero_and_the_scores_cover_what_was_dropped(step, metric):
    overrides = [f"algorithm.filter_groups.metric={metric}", "ext.max_failed_share=0.3"]
    groups, episodes, metrics = step([[1, 1, 1, None], [1, 0, 0, None], MIXED, [1] * 4], *overrides)
    assert (groups, episodes, metrics["ext/failed_episodes"]) == (["g1", "g2"], 7, 2)
    assert metrics["ext/success_rate"] == pytest.approx((1 + 1 / 3 + 1 / 2 + 1) / 4)


def test_a_group_with_one_survivor_is_replaced(step):
    assert step([[1, None, None, None], MIXED, MIXED, WRONG], "ext.max_failed_share=0.5")[0] == ["g1", "g2"]


@pytest.mark.parametrize("group", [DOWN, [0, 0, None, None]])
def test_a_dead_retriever_stops_the_run_with_its_cause(step, group):
    with pytest.raises(RuntimeError, match="of 8 train episodes failed, most often with: the retriever is down"):
        step(itertools.repeat(group))


def test_a_model_that_never_succeeds_stops_the_run(step, caplog):
    with pytest.raises(RuntimeError, match=r"Of 20 instances, only 0 .*max_num_gen_batches"):
        step(itertools.repeat(WRONG))
    assert "Of 10 instances, only 0" in caplog.text
