"""RAGEN-2's collapse metric and early stopping."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM, MistralConfig
from verl.trainer.ppo.v1 import PPOTrainerSync

from ragen_tasks.collapse import PlayedTurn, collapse_metrics, information, retrieval_accuracy
from ragen_tasks.harness import trees
from support.calls import separate_scores
from support.tiny_model import tiny_model
from support.trainers import make_trainer
from support.verl_runs import varied
from verl_ext.popmask import pack_forest
from verl_ext.trainer.monitoring import collapse
from verl_ext.trainer.monitoring.health import EarlyStopping


def test_the_figures_of_two_prompts():
    # Per token, the first text has 0.6 and 0.2, and the second 0.1 and 0.3. The marginals are 0.4 and 0.2.
    figures = information(np.log([[0.36, 0.04], [0.1, 0.3]]), lengths=[2, 1], own=[0, 1])
    assert (figures["mi"], figures["marginal_std"]) == approx((math.log(1.5), math.log(2) / 2))
    assert figures["zscore"] == approx(math.log(1.5) / (math.log(2) / 2 + 0.001))
    assert (figures["conditional_entropy"], figures["entropy"]) == approx((-math.log(0.18) / 2, -math.log(0.08) / 2))
    # Undivided, both marginals are 0.2.
    assert (figures["mi_seq"], figures["marginal_std_seq"]) == approx((math.log(1.8 * 1.5) / 2, 0))


def test_an_equal_prompt_is_a_hit_and_makes_guessing_easier():
    scores = np.array([[1, 3, 2, 0], [3, 2, 1, 0]])
    is_own = np.array([[1, 1, 0, 0], [0, 0, 1, 0]], dtype=bool)
    expected = {"accuracy@1": 0.5, "guessing@1": 3 / 8, "accuracy@2": 0.5, "guessing@2": (5 / 6 + 1 / 2) / 2}
    assert retrieval_accuracy(scores, is_own) == approx(expected)


def test_the_running_z_score_starts_at_the_first_deviation():
    state = {}
    assert collapse.running_zscores({"a_mi": 2, "a_marginal_std": 0.999}, state) == approx({"a_zscore_ema": 2})
    assert collapse.running_zscores({"a_mi": 3, "a_marginal_std": 10.999}, state) == approx({"a_zscore_ema": 1.5})


LETTERS = SimpleNamespace(encode=lambda text, **_: list(text.encode()), decode=lambda ids: bytes(ids).decode())


def measured(reply_to, prompts=("a", "b", "c", "d")):
    """Under a policy that is sure to write its prompt's first letter, and writes any other text at -5."""
    asked = []

    def score(prompts, texts):
        asked.extend(map(LETTERS.decode, prompts))
        return np.array([[0.0 if text == prompt[:1] else -5.0 for prompt in prompts] for text in texts])

    groups = [[[PlayedTurn(LETTERS.encode(prompt), reply_to(prompt))]] * 2 for prompt in prompts]
    return collapse_metrics(groups, LETTERS, score, samples=16, seed=0), set(asked)


def test_reasoning_that_follows_its_prompt_has_information_and_a_template_has_none():
    own, asked = measured(lambda prompt: f"<think>{prompt}</think>Up")
    assert own["collapse_first_turn_mi"] == approx(math.log(4 / (1 + 3 * math.exp(-5))))
    assert own["collapse_first_turn_accuracy@1"] == own["collapse_any_turn_accuracy@1"] == 1
    assert (own["collapse_first_turn_samples"], own["collapse_any_turn_samples"]) == (8, 16)
    assert asked == {f"{letter}<think>" for letter in "abcd"}
    template, _ = measured(lambda prompt: "<think>Let me see.</think>Up")
    assert (template["collapse_first_turn_mi"], template["collapse_any_turn_mi"]) == approx((0, 0))


def test_the_prompt_ends_with_the_opening_mark_whoever_wrote_it():
    assert measured(lambda prompt: "<think>x</think>", ["a<think>", "b<think>"])[1] == {"a<think>", "b<think>"}
    assert measured(lambda prompt: "<Think>x</Think>", "ab")[1] == {"a<Think>", "b<Think>"}
    assert measured(lambda prompt: "[THINK]x[/THINK]", "ab")[1] == {"a[THINK]", "b[THINK]"}


def test_without_reasoning_after_two_prompts_nothing_is_scored():
    assert measured(lambda prompt: "<think> </think>Up") == ({}, set())
    assert measured(lambda prompt: "<think>x</think>", "aa") == ({}, set())


def drawn(count, longest):
    rng = random.Random(count)
    return [tuple(rng.choices(range(64), k=rng.randint(1, longest))) for _ in range(count)]


PROMPTS, TEXTS = [(5,), *drawn(3, 12)], drawn(7, 6)


def test_on_hf_a_prompt_and_its_continuations_are_one_pass_that_equals_separate_ones():
    model, passes = tiny_model(), []
    expected = separate_scores(model, PROMPTS, TEXTS, 0.7)
    model.register_forward_hook(lambda *_: passes.append(1))
    assert trees.cross_log_probs(model, PROMPTS, TEXTS, 0.7) == approx(expected, abs=1e-4)
    assert len(passes) == len(PROMPTS) + 2  # two try the mask


def test_on_hf_a_model_that_the_mask_cannot_serve_gets_separate_passes():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MistralConfig(vocab_size=64, num_hidden_layers=1, sliding_window=3, initializer_range=0.5, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    assert trees.cross_log_probs(model, PROMPTS, TEXTS, 1) == approx(
        separate_scores(model, PROMPTS, TEXTS, 1), abs=1e-4
    )


@pytest.mark.parametrize("mode", ["tree", "off"])
def test_in_training_the_packed_sequences_equal_separate_passes(mode):
    model = tiny_model(attention="pop_mask" if mode == "tree" else "sdpa")

    @torch.no_grad()
    def actor(batch):
        assert len(batch) % 3 == 0
        rows = []
        for ids, depths in zip(batch["input_ids"].unbind(), batch["depths"].unbind(), strict=True):
            logits = model(ids[None], position_ids=depths[None]).logits[0] / batch["temperature"]
            rows.append(logits.log_softmax(-1).gather(1, ids.roll(-1)[:, None])[:, 0])
        return {"log_probs": torch.nested.as_nested_tensor(rows, layout=torch.jagged)}

    meter = collapse.CollapseMeter(
        varied(
            "starpo", "trainer.n_gpus_per_node=3", "actor_rollout_ref.rollout.temperature=0.7", f"ext.pop_mask='{mode}'"
        )
    )
    expected = separate_scores(tiny_model(), PROMPTS, TEXTS, 0.7)
    assert meter.cross_log_probs(actor, PROMPTS, TEXTS) == approx(expected, abs=1e-4)


def test_each_calls_prompt_is_found_again_in_a_packed_sequence():
    calls = [([1, 2], [3]), ([1, 2, 3, 4], [5, 6]), ([1, 2, 5, 6, 7], [8]), ([1, 9, 9], [2]), ([1, 2, 3, 4], [7])]
    row, spans = pack_forest(calls)
    turns = [SimpleNamespace(reply="")] * len(calls)
    record = SimpleNamespace(transcript=SimpleNamespace(turns=turns), reply_starts=[span.start - 2 for span in spans])
    tensors = {"input_ids": row.input_ids, "depths": row.position_ids, "loss_mask": row.loss_mask[2:]}
    assert [turn.prompt_ids for turn in collapse.played_turns(record, tensors)] == [prompt for prompt, _ in calls]


def first_stop(stds, differing=None):
    rules = EarlyStopping()
    for step, std in enumerate(stds, 1):
        share = 1.0 if differing is None else differing[step - 1]
        if rules.after_step({"ext/reward_std": std, "ext/outcome_spread_fraction": share}):
            return step
        rules = EarlyStopping.model_validate_json(rules.model_dump_json())  # as in a resumed run
    return None


def test_a_run_stops_after_ten_steps_in_a_row_under_a_tenth_of_its_first_deviation():
    assert first_stop([1] * 10 + [0.09] * 20) == 20
    assert first_stop([1] * 10 + [0.09] * 9 + [0.11] + [0.09] * 20) == 30
    assert first_stop([10] + [0.09] * 30) == 20  # the first ten do not count
    assert first_stop([1] * 10 + [0.11] * 30) is None


def test_a_run_stops_after_five_batches_in_a_row_without_a_difference():
    assert first_stop([1] * 10, differing=[0, 0, 0, 0, 0.5, 0, 0, 0, 0, 0]) == 10


@pytest.mark.parametrize(("early_stop", "last_step"), [(True, 8), (False, 50)])
def test_five_validations_without_success_on_one_task_make_the_next_step_the_last(monkeypatch, early_stop, last_step):
    monkeypatch.setattr(PPOTrainerSync, "_validate", lambda trainer: {"val/easy/success_rate": 1.0})
    trainer = make_trainer(varied("starpo", f"ext.early_stop={early_stop}").raw)
    trainer.total_training_steps, trainer.validation_generations_logger = 50, None
    for trainer.global_steps, rate in enumerate([0, 0.01, 0, 0, 0, 0, 0.009, 0], 1):
        trainer.reporter.report_validation = lambda *_, rate=rate: {"val/hard/success_rate": rate}
        trainer._validate()
    assert trainer.total_training_steps == last_step
