"""Whole runs of the stock `main_ppo`. Between them they exercise every private name of verl's that we use."""

import json
import re
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import ROOT, mock_vllm, read_rows, write_rows
from support.calls import separate_scores
from support.rated import assigner
from support.verl_runs import main_ppo
from verl_ext.trainer.rollout.records import EpisodeRecord

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny_run(tiny_agent):
    return [
        f"actor_rollout_ref.model.path={tiny_agent}",
        "actor_rollout_ref.actor.optim.lr=5e-4",
        "actor_rollout_ref.actor.optim.weight_decay=0",
        "actor_rollout_ref.rollout.n=8",
        "data.train_batch_size=4",
        "trainer.total_training_steps=2",
        "ext.max_turns=5",
        "ext.env.top_k=1",
    ]


def yes_or_no(folder):
    """Questions at which guessing spreads the rewards."""
    questions = [{"question": f"Is {i} the mentor of Bo?", "answer": "yes"} for i in range(20)]
    write_rows(folder / "questions.jsonl", questions)
    write_rows(folder / "corpus.jsonl", [{"title": "Bo", "text": f"The {x} of Bo is Ki."} for x in ("mentor", "seat")])
    return ["data.train_files=questions.jsonl", "ext.env.corpus=corpus.jsonl"]


@pytest.fixture(scope="module")
def grpo(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    run = main_ppo(
        folder,
        *tiny_run,
        *yes_or_no(folder),
        "ext.rewards.judge=cross_encoder",
        "+ext.rewards.custom.brevity={function:support.rated.brevity,weight:0.05}",
        "actor_rollout_ref.rollout.temperature=0.8",
        "actor_rollout_ref.actor.use_dynamic_bsz=false",
        "ext.gigpo=0.5",
        "ext.collapse.freq=2",
        "ext.collapse.samples=6",
        "trainer.save_freq=2",
        "actor_rollout_ref.actor.checkpoint.save_contents=[model,hf_model]",
    )
    assert run.code == 0, run.output
    return run


def test_grpo_searches_and_pops_and_the_trainer_agrees_with_the_sampler(grpo):
    for step in (grpo.steps[1], grpo.steps[2]):  # the second also shows that the server got the new weights
        assert all(step[f"ext/{name}_per_episode"] > 0 for name in ("searches", "summaries", "backtracks", "pops"))
        assert step["ext/logprob_gap_mean_after_pop"] <= step["ext/logprob_gap_max"] < 1e-3
        assert step["ext/failed_episodes"] == 0


def test_the_reference_and_the_update_use_the_same_mask(grpo):
    assert grpo.steps[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-7)
    assert grpo.steps[1]["actor/ppo_kl"] == pytest.approx(0, abs=1e-6)
    assert grpo.steps[2]["actor/kl_loss"] > 1e-5


def test_rewards_change_the_weights_and_the_checkpoint_is_a_stock_model(grpo, tiny_agent):
    outcomes = {key: episode["outcome"] for key, episode in grpo.episodes[0].items()}
    assert 0 < grpo.steps[1]["ext/success_rate"] == np.mean(list(outcomes.values())) < 1
    assert grpo.steps[1]["critic/score/mean"] == np.mean([outcomes[key] for key in grpo.updates[0]["rows"]])
    [saved] = grpo.folder.glob("checkpoints/*/*/global_step_2/actor/huggingface")
    before, after = load_file(tiny_agent / "model.safetensors"), load_file(saved / "model.safetensors")
    assert all((after[name] - before[name]).abs().max() > 1e-4 for name in before)
    assert "pop_mask" not in json.dumps(json.loads((saved / "config.json").read_text()))


def test_the_run_says_what_it_chose_and_validates(grpo):
    assert "verl_ext: training on the CPU (ext.device=cpu)" in grpo.output
    assert "18 training instances; 2 for validation, held out of data.train_files" in grpo.output
    assert "rejection by upper_bound keeps 16 of 32 episodes a step" in grpo.output
    assert "the workers share one retriever" in grpo.output
    assert {"val/agentic_rag_mini/f1", "val/agentic_rag_mini/success_rate"} <= grpo.steps[2].keys()


def test_no_released_metric_is_gone(grpo):
    for path in (ROOT / "tests/releases").glob("*/training_metrics.txt"):
        assert set(path.read_text().splitlines()) - grpo.steps[2].keys() == set()


def test_the_run_ends_with_its_token_totals(grpo):
    validated = [
        row for path in grpo.folder.glob("checkpoints/*/*/transcripts/validation_*") for row in read_rows(path)
    ]
    turns = [turn for episode in validated for turn in episode["turns"]]
    shown, written = (sum(turn[name] for turn in turns) for name in ("prompt_tokens", "reply_tokens"))
    sampled = sum(sum(episode["reply_tokens"]) for step in grpo.episodes for episode in step.values())
    assert f"input and {sampled:,} output tokens in" in grpo.output.partition("training took")[2]
    assert f"validation took {shown:,} input and {written:,} output tokens in" in grpo.output


def test_rejection_halves_every_pass_and_frees_the_dropped_rows(grpo):
    assert [step["ext/kept_fraction"] for step in (grpo.steps[1], grpo.steps[2])] == [0.5, 0.5]
    assert [(len(update["rows"]), update["stored"]) for update in grpo.updates] == [(16, 16), (16, 16)]
    played = {key: episode["packed_tokens"] for step in grpo.episodes for key, episode in step.items()}
    kept = sum(played[key] for update in grpo.updates for key in update["rows"])
    assert grpo.tokens == {"reference": kept, "update": kept}  # the only update of a step is its own old policy
    assert 0.35 < kept / sum(played.values()) < 0.65


def test_the_update_gives_the_old_policys_metrics_and_counts_its_tokens(grpo):
    for episodes, update, step in zip(grpo.episodes, grpo.updates, (grpo.steps[1], grpo.steps[2]), strict=True):
        assert 0 < step["actor/entropy"] == step["ext/token_entropy"] and "actor/entropy_loss" not in step
        assert step["training/rollout_probs_diff_max"] < 1e-3 and abs(step["rollout_corr/kl"]) < 1e-4
        assert all(value is not None for value in step.values())  # as NaN is logged
        packed = sum(episodes[key]["packed_tokens"] for key in update["rows"])
        assert step["ext/tokens_backward"] == step["ext/tokens_computed"] <= packed < step["ext/tokens_separate"]
        assert step["ext/kernel_fallback"] == 0


def check_advantages(run, model, outcome_advantage, *overrides):
    """Work the first step's advantages out again, action by action, and compare with what the update was given."""
    tokenizer, episodes = AutoTokenizer.from_pretrained(model), run.episodes[0]
    assert all(run.steps[1][f"ext/reward/{kind}"] > 0 for kind in ("format", "retrieval"))
    records = [EpisodeRecord.model_validate(episode) for episode in episodes.values()]
    assigned = dict(zip(episodes, assigner(*overrides).assign(records), strict=True))
    on_searches = set()
    for key, row in run.updates[0]["rows"].items():
        if key not in episodes:
            assert row["advantages"] == []  # padding
            continue
        episode, process = episodes[key], np.array(row["advantages"]) - outcome_advantage(key, row)
        ends = np.cumsum(episode["reply_tokens"])
        for i, (start, end) in enumerate(pairwise([0, *ends])):
            assert process[start:end] == pytest.approx(assigned[key].credit[i], abs=1e-4)
            if episode["process_rewards"]["retrieval"][i] is not None:
                reply = tokenizer.decode(row["responses"][start:end])
                assert "<search>" in reply  # a sample may not close it
                assert reply.endswith("<|im_end|>") or episode["transcript"]["turns"][i].get("cut")
                on_searches.add((episode["group"], episode["outcome"], round(process[start], 3)))
    assert len(on_searches) > len({search[:2] for search in on_searches})  # the same outcome, other advantages


def z_score(run, key):
    episodes = run.episodes[0]
    outcomes = [other["outcome"] for other in episodes.values() if other["group"] == episodes[key]["group"]]
    return (episodes[key]["outcome"] - np.mean(outcomes)) / (np.std(outcomes, ddof=1) + 1e-6)


def test_under_grpo_each_action_has_the_outcomes_z_score_and_its_own_credit(grpo, tiny_agent):
    assert all(grpo.steps[1][f"ext/reward/{kind}"] > 0 for kind in ("memory", "brevity"))
    brevity = 'ext.rewards.custom.brevity={function: "support.rated.brevity", weight: 0.05}'
    check_advantages(grpo, tiny_agent, lambda key, row: z_score(grpo, key), brevity, "ext.gigpo=0.5")


def test_the_collapse_metric_scores_packed_trees_as_separate_passes_would(grpo, tiny_agent):
    first = read_rows(grpo.folder / "cross_scores.jsonl")[0]  # before any update
    separate = separate_scores(
        AutoModelForCausalLM.from_pretrained(tiny_agent), first["prompts"], first["continuations"], 0.8
    )
    assert np.array(first["log_probs"]) == pytest.approx(separate, abs=1e-3) and separate.size > 1
    endings = AutoTokenizer.from_pretrained(tiny_agent).batch_decode([prompt[-12:] for prompt in first["prompts"]])
    assert all(ending.endswith("assistant\n<think>") for ending in endings)
    assert all("ext/collapse_any_turn_zscore_ema" in grpo.steps[step] for step in (1, 2))


@pytest.fixture(scope="module")
def unmasked_paper(tiny_run, tmp_path_factory):
    """Three things in one run, as each takes minutes: the paper's script, its servers, and the control with no mask."""
    folder = tmp_path_factory.mktemp("paper")
    overrides = ["ext.tasks=[agentic_rag_mini_paper]", "ext.pop_mask=off", "trainer.total_training_steps=1"]
    overrides += ["ext.format=tags", "ext.pop_rule=stretch"]  # as the tiny agent was taught
    overrides.append("ext.max_failed_share=0.2")  # with 7 episodes left in each group, keeping 24 must split one
    servers = [
        sys.executable,
        ROOT / "examples/train/with_servers.py",
        "--cpu",
        "--corpus=corpus.jsonl",
        "--judge=mock",
    ]
    launcher = [*servers, ROOT / "examples/train/agentic_rag_3b_8gpus.sh"]
    variables = {"FAIL_EPISODES": "1:7", "PATH": mock_vllm.install(folder)}
    run = main_ppo(folder, *tiny_run, *yes_or_no(folder), *overrides, launcher=launcher, **variables)
    assert run.code == 0, run.output
    return run


def test_without_the_mask_the_gap_opens_after_the_first_pop(unmasked_paper):
    assert unmasked_paper.steps[1]["ext/logprob_gap_max"] > 0.05
    assert unmasked_paper.steps[1]["ext/logprob_gap_mean_after_pop"] > 0.01


def test_the_papers_script_trains_with_the_servers_that_were_started_for_it(unmasked_paper):
    [log] = unmasked_paper.folder.glob("outputs/servers/judge_*.log")
    assert log.read_text().count("POST /v1/chat/completions") > 1
    assert unmasked_paper.steps[1]["ext/reward/retrieval"] > 0


def test_saved_episodes_say_whether_they_were_kept_and_what_advantage_each_action_got(unmasked_paper):
    run = unmasked_paper
    saved = [row["training"] for row in read_rows(next(run.folder.glob("checkpoints/*/*/transcripts/train_000001*")))]
    given = []
    for key in run.updates[0]["rows"].keys() & run.episodes[0].keys():
        replies = np.split(run.updates[0]["rows"][key]["advantages"], np.cumsum(run.episodes[0][key]["reply_tokens"]))
        given += [reply.mean() for reply in replies[:-1]]
    assert (len(saved), sum(own["kept"] for own in saved)) == (32, 24) and np.std(given) > 0
    assert sorted(value for own in saved for value in own["advantages"]) == pytest.approx(sorted(given), abs=1e-5)


def test_the_console_is_short_and_verls_output_is_in_the_log(unmasked_paper):
    [log] = unmasked_paper.folder.glob("checkpoints/*/*/train.log")
    assert re.search(
        r"step 1/1 +success +\d+% +return .* entropy .* grad norm .* kept .* gap .* s\n", unmasked_paper.output
    )
    assert "verl_ext: WARNING: Step 1: The sampler's and the trainer's" in unmasked_paper.output
    assert "   model | " in unmasked_paper.output
    assert len(unmasked_paper.output.splitlines()) < 200 < 1000 < len(log.read_text().splitlines())


def test_under_the_papers_rule_a_part_of_a_group_keeps_the_whole_groups_statistics(unmasked_paper):
    run = unmasked_paper
    assert min(Counter(run.episodes[0][key]["group"] for key in run.updates[0]["rows"]).values()) < 7
    for key in run.updates[0]["rows"].keys() & run.episodes[0].keys():
        rewards = {name: token_rewards(own) for name, own in run.episodes[0].items() if name[:-4] == key[:-4]}
        every = np.concatenate(list(rewards.values()))
        expected = (rewards[key] - every.mean()) / (every.std() + 1e-6)
        assert run.updates[0]["rows"][key]["advantages"] == pytest.approx(expected, abs=1e-4)


def token_rewards(episode):
    """The paper's equations 3, 7 and 1."""
    process = np.nansum(np.array(list(episode["process_rewards"].values()), dtype=float), axis=0)
    return episode["outcome"] + np.repeat(process * 5 / max(process.sum(), 5), episode["reply_tokens"])


@pytest.fixture(scope="module")
def ppo(tiny_run, tmp_path_factory):
    overrides = ["algorithm.adv_estimator=gae", "ext.env.train_size=8", "ext.max_failed_share=0.2"]
    run = main_ppo(tmp_path_factory.mktemp("ppo"), *tiny_run, *overrides, FAIL_EPISODES="1:0|2:[0-3]")
    assert 1 in run.steps, run.output
    return run


def test_ppo_leaves_out_a_few_failed_episodes_and_stops_at_many(ppo):
    step = ppo.steps[1]  # it trains on 14 of 28 episodes, and 2 padding rows
    assert (step["ext/failed_episodes"], step["ext/kept_fraction"], step["ext/logprob_gap_max"] < 1e-3) == (
        4,
        0.5,
        True,
    )
    assert step["critic/grad_norm"] > 0
    assert ppo.code != 0 and 2 not in ppo.steps
    assert "16 of 32 train episodes failed, most often with: ConnectionError: the retriever is down" in ppo.output
    assert re.search(r"agentic_rag_mini instance '.+', rollout 0: ConnectionError", ppo.output)


def test_under_ppo_credit_is_added_to_gae_and_the_critic_learns_the_outcome_alone(ppo, tiny_agent):
    rows = ppo.updates[0]["rows"]
    gae = {key: np.subtract(row["returns"], row["values"]) for key, row in rows.items()}
    every = np.concatenate(list(gae.values()))
    check_advantages(ppo, tiny_agent, lambda key, row: (gae[key] - every.mean()) / every.std(ddof=1))
    for key in rows.keys() & ppo.episodes[0].keys():
        assert np.array(rows[key]["returns"]) == pytest.approx(ppo.episodes[0][key]["outcome"], abs=1e-4)


def test_a_misspelt_setting_stops_the_run_before_ray_starts(tmp_path):
    run = main_ppo(tmp_path, "+ext.env.corpos=x")
    assert run.code != 0
    assert "unknown key 'corpos'. Did you mean 'corpus'?" in run.output
    assert "ray init" not in run.output


def test_under_local_ray_no_cloud_metadata_is_asked_for():
    code = (
        "import os, ray._common.usage.usage_lib as usage\n"
        "usage.get_cloud_from_metadata_requests = lambda: os._exit(3)\n"
        "usage.get_cluster_config_to_report(os.path.expanduser('~/ray_bootstrap_config.yaml'))"
    )
    assert subprocess.run([ROOT / "scripts/local-ray", sys.executable, "-c", code]).returncode == 0
