"""verl's own FSDP2 engines with ours on top, on one rank and on two, without Ray."""

import os
import subprocess
import sys

import pytest
from transformers import AutoConfig

from support import ROOT, read_rows, write_rows
from support.families import family_model
from support.tiny_model import tiny_model
from support.verl_runs import PYTHONPATH
from verl_ext.trainer.engine.engines import needs_checkpointing

LORA = {"lora_rank": 4}
FUSED = {"use_fused_kernels": True}
CHECKPOINTED = {"enable_gradient_checkpointing": True}
BF16 = {"fsdp_config": {"mixed_precision": {"param_dtype": "bf16"}}}
FIXED = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1}
IDLE = {"without_advantage": [0, 1, 2, 5]}
SHORTCUTS = {"on_policy": True, "skips": True, **IDLE}
SPLIT = {"max_token_len_per_gpu": 120}  # the longest context has 108 tokens, and the largest tree over 200
LOSSES = ("vanilla", "gspo", "geo_mean", "gpg", "cispo", "sapo", "dppo_tv", "dppo_kl", "dro", "kl_cov", "clip_cov")
AGGREGATIONS = ("token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "gpt_oss")


def objective(mode, aggregation="token-mean"):
    policy_loss = {"loss_mode": mode, "dro_beta": 0.5, "kl_cov_ratio": 0.2, "clip_cov_ratio": 0.05, "clip_cov_lb": 0.1}
    return {"objective": {"policy_loss": policy_loss, "loss_agg_mode": aggregation}}


def case(mode, role="actor", model="llama", ranks=1, settings=None, **overrides):
    options = {"settings": settings or {}, "overrides": overrides}
    return {"mode": mode, "role": role, "path": model, "ranks": ranks, **options}


EXACT = {
    f"{mode} {name}": case(mode, **options)
    for mode in ("tree", "replay")
    for name, options in {
        "actor": {},
        "reference": {"role": "reference"},
        "critic": {"role": "critic"},
        "padded": {"use_remove_padding": False, "settings": {"use_remove_padding": False}},
        "one micro-batch": {"settings": {"max_token_len_per_gpu": 10_000}},
        "reference in a LoRA actor": {"role": "reference", **LORA},
        "actor on two ranks": {"ranks": 2},
        "critic on two ranks": {"role": "critic", "ranks": 2, **CHECKPOINTED},
        "split": {"settings": SPLIT, **CHECKPOINTED},
        "split reference": {"role": "reference", "settings": SPLIT},
        "split critic on two ranks": {"role": "critic", "ranks": 2, "settings": SPLIT},
        "split GSPO on two ranks": {"ranks": 2, "settings": SPLIT, **objective("gspo", "seq-mean-token-mean")},
        "split, two rows at a time": {"settings": {**SPLIT, **FIXED, "micro_batch_size_per_gpu": 2}},
        "a row at a time on two ranks": {"ranks": 2, "settings": FIXED},
        "LoRA with checkpointing on two ranks": {"ranks": 2, **LORA, **CHECKPOINTED},
        "fused kernels with an untied head on two ranks": {"ranks": 2, **FUSED, **CHECKPOINTED},
    }.items()
} | {
    "a temperature for each row": case(
        "tree", settings={"temperature_by_row": True}, fsdp_config={"entropy_checkpointing": True}
    ),
    "on-policy with an entropy bonus": case("tree", settings={"on_policy": True}),
    "on-policy, a row at a time, with LoRA": case("tree", settings={"on_policy": True, **FIXED}, **LORA),
    "rows without advantage": case("tree", settings=IDLE),
    "rows without advantage, skipped": case("tree", settings={"skips": True, **IDLE}),
    "no advantage at all": case("tree", settings={"skips": True, "without_advantage": list(range(8))}),
    "both shortcuts": case("tree", settings=SHORTCUTS),
    "both shortcuts in replay": case("replay", settings=SHORTCUTS),
    "both shortcuts, fused, on two ranks": case("tree", ranks=2, settings=SHORTCUTS, **FUSED, **CHECKPOINTED),
    "replay linear attention": case("replay", model="qwen3_5"),
    "replay soft-capping": case("replay", model="gemma2"),
    "replay Llama 4": case("replay", model="llama4_text"),
    "split with both shortcuts on two ranks": case("tree", ranks=2, settings={**SPLIT, **SHORTCUTS}),
    "a temperature for each row, split": case("tree", settings={"temperature_by_row": True, **SPLIT}),
    "a critic's sum over the longest response": case(
        "tree", "critic", settings=SPLIT, objective={"loss_agg_mode": "seq-mean-token-sum-norm"}
    ),
    "Qwen3-VL": case("tree", model="qwen3_vl", **FUSED),
    "Qwen3.5 with LoRA": case("tree", model="qwen3_5", ranks=2, settings=SPLIT, **LORA, **CHECKPOINTED),
    "Qwen3.5 with fused kernels": case("tree", model="qwen3_5", **FUSED),
    "LFM2 with LoRA": case("tree", model="lfm2", **LORA, **CHECKPOINTED),
}
EXACT |= {name: case("tree", model=name, ranks=2, settings=SPLIT, **CHECKPOINTED) for name in HYBRIDS}
EXACT |= {f"{name} critic": case("tree", "critic", name) for name in ("lfm2", "gemma3", "gemma4_text", "qwen3_5_moe")}
EXACT["llama4 critic"] = case("replay", "critic", "llama4")
EXACT |= {f"split {mode}": case("tree", settings=SPLIT, **objective(mode)) for mode in (*LOSSES, "users_own")}
EXACT |= {f"split {name}": case("tree", settings=SPLIT, **objective("vanilla", name)) for name in AGGREGATIONS}
EXACT |= {
    f"split {mode}, on-policy": case("tree", settings={"on_policy": True, **SPLIT}, **objective(mode))
    for mode in ("gspo", "geo_mean", "kl_cov")
}
INEXACT = {
    "off": case("off"),
    "bf16": case("tree", **BF16, **CHECKPOINTED),
    "bf16 with LoRA": case("tree", ranks=2, settings={"reference_first": True, "on_policy": True}, **BF16, **LORA),
}
REFUSED = {
    "an indexer under the mask": (case("tree", model="glm_moe_dsa"), "an indexer"),
    "a context past dynamic RoPE's base": (case("replay", model="dynamic"), "ext.max_context_tokens=32"),
    "a fused soft-capped head": (case("replay", model="gemma2", **FUSED), "final_logit_softcapping"),
    "a fused critic": (case("tree", "critic", **FUSED), "critic.model.use_fused_kernels=false"),
    "an image from a tool": (case("tree", settings={"with_image": True}), "holds an image"),
    "an unknown mode": (case("auto"), "VERL_EXT_POP_MASK is 'auto'"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case, what each of its ranks measured."""
    folder = tmp_path_factory.mktemp("engine")
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    tiny_model(rope_parameters=dynamic, max_position_embeddings=32).save_pretrained(folder / "dynamic")
    cases = {**EXACT, **{name: refused for name, (refused, _) in REFUSED.items()}, **INEXACT}
    for name in {own["path"] for own in cases.values()} - {"dynamic"}:
        family_model(name).save_pretrained(folder / name)
    write_rows(folder / "cases.jsonl", [{"name": name, **options} for name, options in cases.items()])
    command = [ROOT / "scripts/local-ray", sys.executable, "-m", "support.engine_errors"]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": PYTHONPATH}, check=True)
    ranks = [read_rows(path)[0] for path in sorted(folder.glob("results-*"))]
    return {name: [rank[name] for rank in ranks if name in rank] for name in cases}


@pytest.mark.parametrize("name", EXACT)
def test_outputs_and_the_update_equal_those_of_separate_passes_in_one_process(results, name):
    assert len(results[name]) == EXACT[name]["ranks"]
    for rank in results[name]:
        assert "error" not in rank, rank["error"]
        assert rank["outputs"] < 1e-4
        assert EXACT[name]["role"] == "reference" or rank["update"] < 1e-4
        assert rank.get("loss", 0) < 1e-4
        budget = EXACT[name]["settings"].get("max_token_len_per_gpu", 300)
        assert max(rank["passes"] + rank.get("update_passes", [])) <= budget


def test_without_the_mask_both_are_wrong(results):
    (off,) = results["off"]
    assert off["outputs"] > 0.5 and off["update"] > 0.1


def test_bf16_only_rounds(results):
    (rounded,), (off,) = results["bf16"], results["off"]
    assert 1e-3 < rounded["outputs"] < 0.1 * off["outputs"] and rounded["update"] < 0.1 * off["update"]


def test_a_lora_in_bf16_trains_when_the_first_pass_of_all_is_the_references(results):
    assert all(rank["update"] < 0.1 * results["off"][0]["update"] for rank in results["bf16 with LoRA"])


@pytest.mark.parametrize("mode", ["tree", "replay"])
def test_ranks_with_unequal_pops_make_equally_many_passes(results, mode):
    first, second = (rank["passes"] for rank in results[f"{mode} actor on two ranks"])
    assert len(first) == len(second) > 1
    assert sum(first) > 1.3 * sum(second)


def test_rows_in_one_micro_batch_share_their_prefixes(results):
    (together,) = results["tree one micro-batch"][0]["passes"]
    apart = sum(tokens for rank in results["tree a row at a time on two ranks"] for tokens in rank["passes"])
    assert together <= apart - 5 * 9  # five rows follow another with the same question
    assert max(results["tree actor"][0]["passes"]) <= 300


def test_only_a_loss_that_reads_other_tokens_takes_passes_for_their_outputs(results):
    (tokenwise,), (by_sequence,), (by_batch,) = (results[f"split {mode}"] for mode in ("vanilla", "gspo", "kl_cov"))
    assert tokenwise["tokens_computed"] == tokenwise["tokens_backward"] == by_sequence["tokens_backward"]
    assert tokenwise["tokens_computed"] < by_sequence["tokens_computed"] < by_batch["tokens_computed"]
    assert results["split gspo, on-policy"][0]["tokens_computed"] == tokenwise["tokens_computed"]
    assert tokenwise["max_pass_tokens"] == max(tokenwise["update_passes"])


def test_an_on_policy_update_is_the_actors_only_pass(results):
    (both,) = results["both shortcuts"]
    assert sum(both["passes"]) == both["tokens_computed"] < both["tokens_separate"]


def test_rows_without_advantage_have_no_backward_pass(results):
    (whole,), (skipped,) = results["rows without advantage"], results["rows without advantage, skipped"]
    assert whole["tokens_backward"] == whole["tokens_computed"] > 1.4 * skipped["tokens_backward"]
    assert all(r["tokens_backward"] < r["tokens_computed"] for r in results["both shortcuts, fused, on two ranks"])
    assert results["no advantage at all"][0]["tokens_backward"] > 0  # or Adam would not take its step


def test_on_the_cpu_only_a_model_with_large_activations_is_checkpointed():
    smol = AutoConfig.for_model("llama", hidden_size=576, intermediate_size=1536, num_attention_heads=9)
    assert needs_checkpointing(smol, 4096) and not needs_checkpointing(tiny_model().config, 4096)


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_train_wrongly_is_refused(results, name):
    assert REFUSED[name][1] in results[name][0]["error"]
