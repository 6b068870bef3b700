"""The trainer and its collaborators as verl puts them together, without Ray."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import PPOTrainerSync
from verl.utils.tracking import Tracking

from ragen_tasks.episode import StopReason, Transcript, Turn
from support.trainers import UsersSampler, make_trainer
from support.verl_runs import compose_config
from verl_ext.trainer import trainer
from verl_ext.trainer.rollout.records import EpisodeRecord
from verl_ext.trainer.rollout.screening import ScreenedBuffer

SAMPLER = "trainer.v1.sampler"
USERS_SAMPLER = [f"{SAMPLER}.custom_sampler.path=pkg://support.trainers", f"{SAMPLER}.custom_sampler.name=UsersSampler"]


def config_of(*overrides):
    return compose_config("+ext=starpo", "ext.device=cpu", *overrides)


def records_of(instances, rollouts, failing=()):
    """By their keys. Each episode has two turns, of 10 and 30 input tokens and 1 and 2 output tokens."""
    turns = [
        Turn(reply="", kept="", well_formed=True, prompt_tokens=shown, reply_tokens=written)
        for shown, written in ((10, 1), (30, 2))
    ]
    records = {}
    for index in range(instances):
        for sample in range(rollouts):
            transcript = Transcript(task="maze", instance=f"level{index}", rollout=sample, prompt="", turns=turns)
            if (index, sample) in failing:
                transcript.stop_reason, transcript.failure = StopReason.FAILED, "the server is down"
            records[f"uid{index}_{sample}_0"] = EpisodeRecord(transcript=transcript, index=index, sample=sample)
    return records


@pytest.fixture
def stored(monkeypatch):
    """Makes a batch of records, with a dict in the place of verl's store."""
    store = {}
    monkeypatch.setattr(trainer, "read_records", lambda batch: {key: store[key] for key in batch.keys})
    monkeypatch.setattr("transfer_queue.kv_clear", lambda keys, partition_id: [store.pop(key) for key in keys])

    def stored(records, partition_id="train"):
        store.update(records)
        return KVBatchMeta(partition_id=partition_id, keys=list(reversed(records)), tags=[{}] * len(records))

    return stored


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.max_inflight_gen_batches=3"],
        [f"{SAMPLER}.sync_refill_failed_groups=true"],
        [*USERS_SAMPLER, f"+{SAMPLER}.sampler_kwargs.mine=1", "algorithm.filter_groups.enable=true"],
    ],
)
def test_the_buffer_is_the_one_that_verl_would_have_made(overrides):
    stock_config = config_of(*overrides, "trainer.v1.trainer_mode=sync")
    stock, ours = PPOTrainerSync(stock_config).replay_buffer, make_trainer(config_of(*overrides)).replay_buffer
    assert isinstance(ours, ScreenedBuffer) and isinstance(ours, type(stock))
    settings = vars(stock).keys() - {"refill_fn"}
    assert {name: getattr(ours, name) for name in settings} == {name: getattr(stock, name) for name in settings}


def test_a_users_sampler_chooses_the_batch_and_is_still_screened_and_watched(stored):
    own, checks = make_trainer(config_of(*USERS_SAMPLER)), []
    assert isinstance(own.replay_buffer, UsersSampler)
    own.heartbeat = SimpleNamespace(check=lambda: checks.append(1))
    records = records_of(4, 4, failing=[(0, 0)])
    own.replay_buffer.batch = stored(records)
    batch, metrics = own.replay_buffer.sample(global_steps=1, partition_id="train", batch_size=4)
    assert (batch.keys, metrics, checks) == (list(records)[1:], {"users": 1, "ext/failed_episodes": 1}, [1])


def test_the_first_few_failed_episodes_are_named(stored, caplog):
    own = make_trainer(config_of("ext.max_failed_share=0.25"))
    failing = [(0, 3), (1, 0), (2, 2), (3, 1)]
    own.screen_batch(stored(records_of(4, 4, failing)), 4, {})
    assert caplog.messages[-1].splitlines() == [
        "4 of 16 train episodes failed, most often with: the server is down",
        "  maze instance 'level0', rollout 3: the server is down",
        "  maze instance 'level1', rollout 0: the server is down",
        "  maze instance 'level2', rollout 2: the server is down",
        "  maze instance 'level3', rollout 1: the server is down",
        "They are left out.",
    ]
    with pytest.raises(RuntimeError, match=r"(?s)5 of 16 .*'level0', rollout 3.*too many"):
        own.screen_batch(stored(records_of(4, 4, [*failing, (3, 2)])), 4, {})


def test_a_run_prints_its_token_totals_even_if_it_ends_in_an_error(stored, monkeypatch, capsys):
    def fit(own, manager):
        for _ in range(2):
            own.screen_batch(stored(records_of(4, 4, failing=[(0, 0)])), 4, {})
        own.screen_batch(stored(records_of(3, 1), "val"), 3, {})
        raise MemoryError

    monkeypatch.setattr(PPOTrainerSync, "fit", fit)
    with pytest.raises(MemoryError):
        make_trainer(config_of()).fit(SimpleNamespace(agent_loop_workers=[]))
    assert capsys.readouterr().out.endswith(
        "training took 1,280 input and 96 output tokens in 64 calls; "
        "validation took 120 input and 9 output tokens in 6 calls.\n"
    )


def test_tensorboard_writes_in_the_runs_folder(tmp_path):
    with patch.dict(os.environ):
        os.environ.pop("TENSORBOARD_DIR", None)
        make_trainer(config_of(f"trainer.default_local_dir={tmp_path}"))
        Tracking("project", "experiment", ["tensorboard"]).finish()
    assert list(tmp_path.glob("tensorboard/events.*"))
