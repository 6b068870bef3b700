"""The StarPO recipe, and games as packed rows, without Ray."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from ragen_tasks.episode import Transcript, Turn
from ragen_tasks.spec import load_spec, shipped_tasks
from support import ROOT
from support.calls import separate_log_probs
from support.tiny_model import tiny_model
from support.verl_runs import compose_config
from verl_ext.config.schema import ExtSettings
from verl_ext.config.view import RunConfig
from verl_ext.trainer.credit.assignment import Advantage, token_advantages
from verl_ext.trainer.dataset import TaskDataset
from verl_ext.trainer.monitoring.scores import mean_scores
from verl_ext.trainer.rollout.agent_loop import EpisodeLoop
from verl_ext.trainer.rollout.records import Placement

# As Qwen3's and DeepSeek-R1's do, it shows an earlier reply without its reasoning.
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def method(*overrides):
    config = compose_config("+ext=starpo", "ext.device=cuda", *overrides)
    actor, algorithm = config.actor_rollout_ref.actor, config.algorithm
    return config.ext.rejection.rule, algorithm.use_kl_in_reward or actor.use_kl_loss, actor.clip_ratio_high


def test_one_switch_leads_from_starpo_s_to_plain_starpo():
    assert method() == ("spread", False, 0.28)
    assert method("ext.stabilize=false") == ("none", True, 0.2)


def test_validation_is_one_rollout_at_the_tasks_temperature():
    for recipe, temperature in {"starpo": 0.5, "agentic_rag": 0}.items():
        sampling = compose_config(f"+ext={recipe}").actor_rollout_ref.rollout.val_kwargs
        assert (sampling.n, sampling.temperature, sampling.top_p, sampling.top_k) == (1, temperature, 1, -1)


def test_verls_limit_on_a_reply_follows_the_longest_task():
    games = [name for name in shipped_tasks() if name.startswith("ragen_")]
    config = compose_config("+ext=starpo", "ext.device=cuda", f"ext.tasks=[{','.join(games)}]")
    assert config.data.max_response_length == 8192  # ragen_webshop_long


def test_in_a_mix_a_setting_reaches_its_own_task_and_each_task_is_validated(tmp_path):
    config = compose_config("+ext=starpo", "ext.tasks=[ragen_bandit,ragen_frozenlake]", "+ext.env.slippery=false")
    assert ExtSettings.of(config.ext).specs()[1].env.slippery is False
    chosen = TaskDataset("task:validation", config.data, max_samples=5).items
    assert [task for task, _ in chosen] == ["ragen_bandit"] * 2 + ["ragen_frozenlake"] * 3
    config.data.seed = 7
    assert TaskDataset("task:validation", config.data, max_samples=5).items == chosen


@pytest.mark.parametrize("history", [None, 0, 2])
@pytest.mark.parametrize("template", [None, DROPS_REASONING], ids=["SmolLM2", "drops reasoning"])
def test_only_sampled_tokens_carry_loss_and_one_row_equals_the_calls(tmp_path, template, history):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = template or tokenizer.chat_template
    path = tmp_path / "task.yaml"
    path.write_text(f"task: mine\nextends: ragen_sokoban\nhistory: {json.dumps(history)}\nmax_tokens: 40")
    config, calls = compose_config("+ext=starpo", "ext.device=cuda", f"ext.tasks=[{path}]"), []

    async def generate(request_id, prompt_ids, sampling_params):
        ids = tokenizer.encode(f"<think>Try {len(calls)}.</think><answer>Jump</answer>")
        calls.append((prompt_ids, ids))
        return SimpleNamespace(token_ids=ids, log_probs=[-1.0] * len(ids), stop_reason="stop", extra_fields={})

    instance = json.dumps(load_spec(path).open().instances("validation")[0])
    loop = EpisodeLoop(SimpleNamespace(config=config), SimpleNamespace(generate=generate), tokenizer)
    place = {"uid": "u", "session_id": 0, "index": 0, "global_steps": 1, "training": True}
    row = asyncio.run(loop.run({}, data_source="mine", instance=instance, **place))

    ids = torch.tensor(row.prompt_ids + row.response_ids)
    mask = torch.tensor([0] * len(row.prompt_ids) + row.response_mask).bool()
    assert len(calls) == 5 and ids[mask].tolist() == [token for _, reply in calls for token in reply]
    assert ("Try 3." in tokenizer.decode(calls[-1][0])) == (template is None and history != 0)
    edited = template is not None or history is not None
    assert (row.record.sampled_before_pop < mask.sum()) == edited
    assert [turn.reward + turn.penalty for turn in row.record.transcript.turns] == [-0.1] * 5
    turns = row.record.transcript.turns
    assert [(turn.prompt_tokens, turn.reply_tokens) for turn in turns] == [(len(p), len(r)) for p, r in calls]

    folded = [([token % 64 for token in prompt], [token % 64 for token in reply]) for prompt, reply in calls]
    logits = tiny_model(attention="pop_mask")(ids[None] % 64, position_ids=torch.tensor([row.depths])).logits[0]
    packed = logits[:-1].log_softmax(-1).gather(1, ids[1:, None] % 64)[mask[1:], 0]
    assert (packed - separate_log_probs(tiny_model(), folded)).abs().max() < 1e-4


def test_a_users_environment_is_a_task_like_any_other():
    config = compose_config("+ext=starpo", f"ext.tasks=[{ROOT}/examples/tasks/guess_number.yaml]")
    assert [len(TaskDataset(files, config.data)) for files in ("task:train", "task:validation")] == [1024, 64]


def test_bi_level_gae_skips_observations_and_padding_and_keeps_the_kl_penalty():
    config = compose_config("+ext=starpo", "ext.bi_level_gae=true", "ext.turn_gamma=0.5")
    columns = {
        "loss_mask": [1, 1, 0, 1],
        "values": [1, 2, 99, 3],
        "rm_scores": [0, 0, 0, 8],
        "token_level_rewards": [-1, 0, 0, 8],
        "advantages": [0] * 4,
        "returns": [0] * 4,
    }
    rows = {"row": {name: np.array(own, float) for name, own in columns.items()}}
    rows["padding"] = dict.fromkeys(columns, np.zeros(1))
    placement = Placement(reply_tokens=[2, 1], reply_starts=[0, 3])
    own = Advantage(0.0, np.ones(2), np.array([0, 0.25]), [0, 8], 8, placement)
    result = token_advantages(rows, {"row": own}, RunConfig(config))
    assert [own.tolist() for own in result["returns"]] == [[3, 4, 0, 8], [0]]
    root = 3**0.5  # before whitening the advantages are 2, 2 and 5
    assert result["advantages"][0] == pytest.approx([-1 / root, -1 / root, 0, 2 / root + 0.25])


def test_credit_and_the_outcomes_mask_follow_calls_that_lie_out_of_order():
    rows = {"row": {"loss_mask": np.array([1, 0, 1, 1]), "advantages": np.zeros(4), "returns": np.zeros(4)}}
    placement = Placement(reply_tokens=[2, 1], reply_starts=[2, 0])
    own = Advantage(2.0, np.array([0, 1]), np.array([0.5, 0.25]), [0, 1], 1, placement)
    result = token_advantages(rows, {"row": own}, RunConfig(compose_config("+ext=agentic_rag")))
    assert result["advantages"][0].tolist() == [2.25, 0, 0.5, 0.5]


def test_a_tasks_own_metric_named_reward_is_not_mixed_with_the_score():
    bought = Turn(reply="", kept="", well_formed=True, reward=1.0, penalty=-0.2)
    episode = Transcript(task="shop", instance="0", rollout=0, prompt="", turns=[bought], metrics={"reward": 1.0})
    means = mean_scores([[episode]])
    assert (means["reward"], means["task_reward"]) == (0.8, 1)
