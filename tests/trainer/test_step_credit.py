"""From scripted replies through the agent loop to advantages: GiGPO, and actions that make an environment raise."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from transformers import AutoTokenizer

from ragen_tasks.envs.games.sokoban.env import SokobanEnv
from support.rated import DIRECTOR, FILM, QUESTION, RIGHT, WRONG
from support.verl_runs import varied
from verl_ext.trainer.credit import assignment
from verl_ext.trainer.credit.selection import Selector
from verl_ext.trainer.rollout.agent_loop import EpisodeLoop
from verl_ext.trainer.rollout.screening import Screen

CORRIDOR = {"id": "corridor", "seed": 0, "board": ["#######", "# @ $.#", "#######"]}
GRPO = ["algorithm.adv_estimator=grpo", "ext.rejection.rule=none", "actor_rollout_ref.rollout.n=2"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def outputs_of(config, tokenizer, instance, *scripts, training=True):
    outputs = {}
    for sample, script in enumerate(scripts):
        replies = iter(script)

        async def generate(request_id, prompt_ids, sampling_params, replies=replies):
            ids = tokenizer.encode(next(replies))
            return SimpleNamespace(token_ids=ids, log_probs=[-1.0] * len(ids), stop_reason="stop", extra_fields={})

        loop = EpisodeLoop(SimpleNamespace(config=config.raw), SimpleNamespace(generate=generate), tokenizer)
        row = {"uid": "u", "session_id": sample, "index": 0, "global_steps": 1, "training": training}
        output = asyncio.run(loop.run({}, data_source=config.ext.tasks[0], instance=json.dumps(instance), **row))
        outputs[f"u_{sample}_0"] = output
    return outputs


def records_of(*arguments, **options):
    return {key: output.record for key, output in outputs_of(*arguments, **options).items()}


def moves(text):
    return [f"<answer>{move}</answer>" for move in text.split()]


def test_gigpo_meets_a_board_again_at_a_later_turn(tokenizer):
    config = varied("starpo", *GRPO, "ext.gigpo=2", "ext.turn_gamma=0.5", "ext.max_turns=3")
    records = records_of(config, tokenizer, CORRIDOR, moves("Up Right Right"), moves("Right Left Left"))
    # The rewards are (-0.1, -0.1, 10.9) and -0.1 thrice, so the returns are (2.575, 5.35, 10.9), (-0.175, -0.15, -0.1).
    # The first board has 2.575, 5.35, -0.175 and -0.1, with the mean 1.9125. The second has 10.9 and -0.15.
    won, lost = Selector(config).select(records)[0].values()
    assert (won.outcome, lost.outcome) == approx((5.5, -5.5))
    assert won.credit / 2 == approx([0.6625, 3.4375, 5.525]) and lost.credit / 2 == approx([-2.0875, -5.525, -2.0125])


def test_without_a_state_steps_meet_at_the_same_latest_result(tokenizer):
    config = varied("agentic_rag", "ext.gigpo=1")
    scripts = [FILM, "<think>so</think>", DIRECTOR, RIGHT], ["<search>drama prizes</search>", WRONG]
    long, short = (record.states for record in records_of(config, tokenizer, QUESTION, *scripts).values())
    assert long[:2] == short and long[1] == long[2] and len(set(long)) == 3


@pytest.fixture
def fragile(monkeypatch):
    """Sokoban in which Down raises the error that the test gives."""
    step = SokobanEnv.step

    def install(error):
        def fragile_step(env, action):
            if action == "Down":
                raise error
            return step(env, action)

        monkeypatch.setattr(SokobanEnv, "step", fragile_step)

    return install


def test_an_action_that_makes_the_environment_raise_comes_last(tokenizer, fragile, monkeypatch):
    fragile(KeyError("Down"))
    config = varied("starpo", *GRPO, "ext.max_turns=3")
    records = records_of(config, tokenizer, CORRIDOR, moves("Down"), moves("Up Up Up"))
    records, metrics = Screen(config).apply(records, "train", 1)
    assert (metrics["ext/action_errors"], metrics["ext/failed_episodes"]) == (1, 0)
    kept, _ = Selector(config).select(records)
    assert [(own.total, own.outcome) for own in kept.values()] == [approx((-0.4, -0.05)), approx((-0.3, 0.05))]

    # verl's own estimators get the cost too.
    store = {key: {"rm_scores": torch.tensor([0, record.transcript.score])} for key, record in records.items()}
    monkeypatch.setattr(assignment, "read_fields", lambda partition, keys, fields: {key: store[key] for key in keys})
    monkeypatch.setattr(
        assignment, "write_tensors", lambda partition, keys, columns: store.update(written=(keys, columns))
    )
    assignment.store_costs(SimpleNamespace(partition_id="train"), kept)
    keys, columns = store["written"]
    assert keys == ["u_0_0"] and columns["rm_scores"][0].tolist() == approx([0, -0.4])


@pytest.mark.parametrize(
    ("error", "other", "said"),
    [(ConnectionResetError(), "Up Up Up", "1 of 3 train episodes failed"), (KeyError(), "Down", "in every episode")],
)
def test_a_lost_connection_and_a_bug_are_not_the_policys(tokenizer, fragile, error, other, said):
    fragile(error)
    config = varied("starpo", *GRPO, "ext.max_turns=3", "actor_rollout_ref.rollout.n=3")
    records = records_of(config, tokenizer, CORRIDOR, moves("Down"), moves(other), moves(other))
    with pytest.raises(RuntimeError, match=said):
        Screen(config).apply(records, "train", 1)


def test_verl_gets_one_figure_named_reward(tokenizer):
    config = varied("starpo", "ext.tasks=[ragen_webshop_mini]", "ext.max_turns=1")
    instance = config.ext.specs()[0].open().instances("validation")[0]
    [output] = outputs_of(config, tokenizer, instance, ["garbage"], training=False).values()
    figures = output.extra_fields["reward_extra_info"]  # verl adds the score to these as `reward`
    assert "reward" not in figures and (output.reward_score, figures["task_reward"]) == (-0.1, 0)
