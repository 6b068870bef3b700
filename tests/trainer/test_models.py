"""How a run's start chooses between the mask and replay. The docs' table of families is the list of cases."""

import re

import pytest
import torch
from verl.utils.config import omega_conf_to_dataclass

from ragen_tasks.errors import InputError
from support import ROOT
from support.families import TEXT, TOWERS, family_model
from support.verl_runs import compose_config
from verl_ext.config.view import RunConfig
from verl_ext.popmask import exactness
from verl_ext.popmask.families import decoder_of
from verl_ext.trainer.engine import critics
from verl_ext.trainer.launch.models import settle_models

_ROWS = re.findall(r"\| (`.*`) \| (tree|replay|refused) \|", (ROOT / "docs/reference/pop-mask.md").read_text())
TABLE = {name: mode for names, mode in _ROWS for name in re.findall(r"`(\w+)`", names)}


@pytest.fixture
def settle(tmp_path):
    """For PPO on GPUs, where a run has a critic and takes fused kernels if it can."""

    def settle(name, *overrides, **changes):
        family_model(name, **changes).save_pretrained(tmp_path)
        own = [f"{part}.model.path={tmp_path}" for part in ("actor_rollout_ref", "critic")]
        own += [f"+{part}.model.load_tokenizer=false" for part in ("actor_rollout_ref", "critic")]
        config = compose_config("+ext=starpo", "ext.device=cuda", *own, *overrides)
        lines = list(settle_models(RunConfig(config), omega_conf_to_dataclass(config.actor_rollout_ref.model)))
        return config.ext.pop_mask, config.actor_rollout_ref.model.use_fused_kernels, " ".join(lines)

    return settle


def test_the_table_has_every_family_that_is_tested():
    assert TABLE.keys() == (TEXT.keys() | TOWERS.keys()) - {"qwen3_vl_text"}


@pytest.mark.parametrize("name", TABLE)
def test_each_family_trains_as_the_table_says(settle, name):
    if TABLE[name] == "refused":
        with pytest.raises(InputError, match="Not even replay is exact"):
            settle(name)
    else:
        mode, _, said = settle(name)
        assert mode == TABLE[name] and "a packed sequence equals separate passes" in said


@pytest.mark.parametrize("name", TABLE)
def test_each_familys_critic_starts_from_the_models_weights(name, tmp_path):
    (model := family_model(name)).save_pretrained(tmp_path)
    model.config.num_labels = 1
    critic = critics.load_value_model(str(tmp_path), torch.float32, model.config, trust_remote_code=False)
    torch.testing.assert_close(decoder_of(critic).state_dict(), decoder_of(model).state_dict())


@pytest.mark.parametrize(
    ("name", "fused"), [("llama", True), ("qwen3_5", True), ("gpt_bigcode", False), ("gemma4_text", False)]
)
def test_fused_kernels_are_taken_where_they_give_the_same_values(settle, name, fused):
    assert settle(name)[1] is fused
    if not fused:
        with pytest.raises(InputError, match=r"Set actor_rollout_ref\.model\.use_fused_kernels=false"):
            settle(name, "actor_rollout_ref.model.use_fused_kernels=true")


def test_the_trial_passes_an_indexers_limit_however_long(settle):
    with pytest.raises(InputError, match="Not even replay is exact"):
        settle("glm_moe_dsa", index_topk=2048)


def test_a_critic_that_would_not_run_is_refused(settle, monkeypatch):
    monkeypatch.setattr(critics, "decoder_of", None)
    with pytest.raises(InputError, match="gives no critic"):
        settle("lfm2")


def test_a_model_that_no_list_knows_to_be_wrong_is_replayed_or_refused(settle, monkeypatch):
    monkeypatch.setattr(exactness, "guard", lambda model: model.set_attn_implementation("sdpa"))
    mode, _, said = settle("llama")
    assert mode == "replay" and "nats off its separate passes" in said
    with pytest.raises(InputError, match=r"nats off its separate passes\. Set ext\.pop_mask=auto or replay"):
        settle("llama", "ext.pop_mask=tree")


def test_a_model_that_cannot_be_tried_is_replayed_unless_the_mask_is_asked_for(settle, monkeypatch):
    monkeypatch.setattr(exactness, "_MOST_PARAMETERS", 10)
    mode, fused, said = settle("llama")
    assert (mode, fused) == ("replay", False) and "does not run on the CPU" in said and "equals" not in said
    assert settle("llama", "ext.pop_mask=tree")[0] == "tree"


@pytest.mark.parametrize(("tried", "other"), [("llama", "llama"), ("qwen3_5_moe", "qwen3_5")])
def test_verls_patches_end_with_the_trial(settle, tried, other):
    stock = {type(part): type(part).forward for part in family_model(other).modules()}
    assert settle(tried)[1] and all(kind.forward is forward for kind, forward in stock.items())
    assert not any(forward.__module__.startswith("verl.") for forward in stock.values())
