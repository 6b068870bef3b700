import pytest
import torch

from support.verl_runs import compose_config
from verl_ext.trainer.monitoring.health import gap_metrics
from verl_ext.trainer.rollout.screening import rows_to_keep
from verl_ext.trainer.trainer import ExtTrainer


def test_a_groups_only_survivor_goes_with_its_failed_siblings():
    groups, failures = "aaabbb", [None, "x", None, "x", None, "x"]
    assert rows_to_keep(groups, failures, min_group=2) == [True, False, True, False, False, False]
    assert rows_to_keep(groups, failures, min_group=1) == [True, False, True, False, True, False]


def test_the_gap_is_split_at_each_episodes_first_pop():
    assert gap_metrics([torch.tensor([1.0, 2.0, 6.0]), torch.tensor([3.0])], [2, 1]) == {
        "ext/logprob_gap_max": 6,
        "ext/logprob_gap_mean": 3,
        "ext/logprob_gap_mean_before_pop": 2,
        "ext/logprob_gap_mean_after_pop": 6,
    }
    assert "ext/logprob_gap_mean_after_pop" not in gap_metrics([torch.tensor([3.0])], [1])


def test_the_trainer_refuses_verls_stock_engine(monkeypatch):
    monkeypatch.delenv("VERL_ENGINE_VENDOR", raising=False)
    monkeypatch.setenv("VERL_ENGINE_DEVICE", "cuda")
    with pytest.raises(RuntimeError, match="VERL_ENGINE_VENDOR=verl_ext"):
        ExtTrainer(compose_config("+ext=agentic_rag"))
