"""One run of `colocate_async` with a teacher, which is killed and resumed."""

from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import read_rows
from support.calls import separate_log_probs
from support.tiny_model import tiny_model
from support.verl_runs import main_ppo

pytestmark = pytest.mark.slow

INSTANCES, ROLLOUTS, STEPS, SAVED = 4, 3, 5, 2


@pytest.fixture(scope="module")
def teacher(tiny_agent, tmp_path_factory):
    """Of another family than the student, with weights that make every token of a context count."""
    folder, tokenizer = tmp_path_factory.mktemp("teacher"), AutoTokenizer.from_pretrained(tiny_agent)
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "initializer_range": 0.2}
    tiny_model("qwen3", **shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(tiny_agent, teacher, tmp_path_factory):
    """It holds the steps that count: those up to the checkpoint, and the resumed ones."""
    overrides = [
        *("trainer.v1.trainer_mode=colocate_async", "trainer.v1.sampler.max_off_policy_threshold=2"),
        "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES=support.stragglers",
        *("distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={teacher}"),
        "distillation.distillation_loss.distillation_loss_coef=0.01",
        *(f"actor_rollout_ref.model.path={tiny_agent}", "actor_rollout_ref.actor.optim.lr=5e-4"),
        *(f"data.train_batch_size={INSTANCES}", f"actor_rollout_ref.rollout.n={ROLLOUTS}", "ext.rejection.keep=0.75"),
        *("data.shuffle=false", "ext.max_turns=5", "ext.env.top_k=1", "trainer.val_before_train=false"),
        *(f"trainer.total_training_steps={STEPS}", f"trainer.save_freq={SAVED}", "trainer.test_freq=3"),
    ]
    folder = tmp_path_factory.mktemp("async")
    killed = main_ppo(folder, *overrides, KILL_AT=str(SAVED + 1))
    assert killed.code != 0 and list(killed.steps) == [1, SAVED], killed.output
    run = main_ppo(folder, *overrides)
    assert run.code == 0, run.output
    run.steps |= killed.steps
    del run.episodes[SAVED]  # of the step that was killed
    run.tokens = {row["step"]: row["rows"] for row in read_rows(folder / "tokens.jsonl")}
    return run


def kept(run, step):
    """Each trained episode's record, with the fields of its sampled tokens."""
    for key, row in run.tokens[step].items():
        is_sampled = torch.tensor(row["loss_mask"]).bool()
        names = ("old_log_probs", "rollout_log_probs", "rollout_is_weights")
        yield run.episodes[step - 1][key], {name: torch.tensor(row[name])[is_sampled] for name in names}


def test_an_episode_spans_an_update_and_only_the_current_weights_tokens_count_for_the_gap(run):
    spans, stale_gaps = 0, []
    for step, metrics in run.steps.items():
        current_gaps, behind = [], []
        for record, row in kept(run, step):
            lags = step - 1 - torch.tensor(record["weight_versions"])
            gaps = (row["old_log_probs"] - row["rollout_log_probs"]).abs()
            current_gaps += gaps[lags == 0].tolist()
            stale_gaps += gaps[lags > 0].tolist()
            behind += lags.tolist()
            spans += len(lags.unique()) > 1
        assert metrics.get("ext/logprob_gap_max") == pytest.approx(max(current_gaps, default=None))
        assert max(current_gaps, default=0) < 1e-3 and min(behind) >= 0
        assert metrics["ext/staleness"] == pytest.approx(fmean(behind))
    assert spans and max(stale_gaps) > 0.01
    assert any("ext/logprob_gap_mean_after_pop" in run.steps[step] for step in range(2, STEPS + 1))


def test_each_token_is_weighted_by_its_ratio_to_the_weights_that_sampled_it(run):
    for _, row in kept(run, STEPS):
        ratios = (row["old_log_probs"] - row["rollout_log_probs"]).exp()
        assert torch.allclose(row["rollout_is_weights"], ratios.clamp(max=2))


def test_no_instance_is_lost_or_repeated_across_the_kill_and_each_keeps_its_process_rewards(run):
    records = [record for step in run.episodes for record in step.values()]
    played = {(record["index"], record["sample"]) for record in records}
    assert len(played) == len(records) == STEPS * INSTANCES * ROLLOUTS
    assert {index for index, _ in played} >= set(range((STEPS - 1) * INSTANCES))  # later ones may still be under way
    assert all(record["process_rewards"] for record in records)
    assert {step["ext/kept_fraction"] for step in run.steps.values()} == {0.75}


def test_validation_runs_between_the_episodes_of_training(run):
    assert [step for step, metrics in run.steps.items() if "val/agentic_rag_mini/reward" in metrics] == [3, STEPS]


def calls_of(row):
    """Each sampled token with its context, and the place of the token before it."""
    path, first = [], len(row["input_ids"]) - len(row["loss_mask"])
    for place, (token, depth) in enumerate(zip(row["input_ids"], row["depths"], strict=True)):
        del path[depth:]
        if place >= first and row["loss_mask"][place - first]:
            yield (list(path), [token]), place - 1
        path.append(token)


@torch.no_grad()
def test_the_teacher_scores_each_token_in_the_context_that_sampled_it(run, teacher):
    model = AutoModelForCausalLM.from_pretrained(teacher)
    rows = sorted(run.tokens[1].values(), key=lambda row: row["depths"][-1] - len(row["depths"]))[:3]
    for row in rows:
        calls, places = zip(*calls_of(row), strict=True)
        scores = torch.tensor(row["teacher_logprobs"])[list(places)]
        assert (scores - separate_log_probs(model, calls)).abs().max() < 1e-4
    assert rows[0]["depths"][-1] < len(rows[0]["depths"]) - 1  # it has a pop
    assert all(step["actor/distillation/loss"] > 0 for step in run.steps.values())
