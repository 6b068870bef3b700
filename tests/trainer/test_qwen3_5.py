"""A tiny Qwen3.5 as it is published, with a vision tower and a processor, from the warm start to lm-eval."""

import json
from importlib.util import find_spec

import pytest
from transformers import AutoTokenizer

from support import read_rows
from support.evaluation import evaluate
from support.families import family_model
from support.tiny_model import CHATML
from support.verl_runs import main_ppo
from verl_ext.cli import main

pytestmark = pytest.mark.slow

BUDGET = 512
PICTURES = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
PICTURES |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2},
    "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor", "patch_size": 2},
}
TASK = """
task: tiny
class: !function ragen_tasks.harness.MultiTurnTask
kind: agentic_rag
version: 1
rollouts: 1
env: {hops: [1], objectives: 4, teacher: reader, top_k: 1, distractors: 12, train_size: 64, validation_size: 3}
instructions: Search, summarise and conclude.
max_turns: 8
max_tokens: 40
max_context_tokens: 512
temperature: 0
"""


@pytest.fixture(scope="module")
def folder(tiny_agent, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    (folder / "tiny.yaml").write_text(TASK)
    tokenizer = AutoTokenizer.from_pretrained(tiny_agent, extra_special_tokens=PICTURES, chat_template=CHATML)
    tokenizer.save_pretrained(folder / "published")
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.05}
    family_model("qwen3_5", **sizes).save_pretrained(folder / "published")
    (folder / "published/processor_config.json").write_text(json.dumps(PROCESSOR))
    options = ["--model", str(folder / "published"), "--steps=120", "--batch-size=2", "--lr=1e-2", "--optimizer=muon"]
    assert main(["warmup", str(folder / "tiny.yaml"), *options, "--out", str(folder / "warm")]) == 0
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    """Three steps, and a fourth after a resume."""
    settings = [
        *("ext.tasks=[tiny.yaml]", "ext.max_turns=null", "ext.max_tokens=null", "ext.collapse.freq=3"),
        *("actor_rollout_ref.model.path=warm", f"actor_rollout_ref.actor.ppo_max_token_len_per_gpu={BUDGET}"),
        *("actor_rollout_ref.actor.optim.lr=1e-4", "trainer.save_freq=3", "trainer.default_local_dir=run"),
    ]
    runs = []
    for steps in (3, 4):
        runs.append(run := main_ppo(folder, *settings, f"trainer.total_training_steps={steps}"))
        assert run.code == 0, run.output
    return runs


def assert_as_published(model):
    assert json.loads((model / "config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert json.loads((model / "processor_config.json").read_text())["processor_class"] == "Qwen3VLProcessor"


def test_the_warm_start_keeps_the_architecture_and_the_processor(folder):
    assert_as_published(folder / "warm")


def test_it_trains_on_trees_in_bounded_passes_and_resumes(runs):
    first, resumed = runs
    assert "pop mask: tree" in first.output and not {1, 2} & resumed.steps.keys()
    # verl can load the processor only with torchvision, and then gives each token four positions.
    assert ("Failed to create processor" in first.output) == (find_spec("torchvision") is None)
    for step in [*(first.steps[number] for number in (1, 2, 3)), resumed.steps[4]]:
        assert step["ext/pops_per_episode"] > 0 and step["actor/grad_norm"] > 0 and step["ext/failed_episodes"] == 0
        assert step["ext/logprob_gap_mean_after_pop"] <= step["ext/logprob_gap_max"] < 1e-4
        assert step["ext/largest_pass_tokens"] <= BUDGET < step["ext/tokens_computed"]


def test_the_export_plays_in_lm_eval_as_the_trainer_validated(folder, runs):
    assert main(["export", str(folder / "run"), "--out", str(folder / "export")]) == 0
    assert_as_published(folder / "export")
    options = {"model_args": f"pretrained={folder / 'export'}", "device": "cpu", "include_path": str(folder)}
    _, played = evaluate("hf", "tiny", limit=None, **options)
    [validated] = map(read_rows, folder.glob("run/transcripts/validation_000004*"))
    assert [[turn.reply for turn in own.turns] for own in played] == [
        [turn["reply"] for turn in own["turns"]] for own in validated
    ]
