"""One run of the stock `main_ppo` on the examples of users' tools and agents, and on three memory rules."""

import random

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from ragen_tasks import load_task
from ragen_tasks.episode import Transcript
from ragen_tasks.episode.chat.call_syntax import write_call
from ragen_tasks.episode.encoding import encode_prompt
from support import ROOT, read_rows
from support.own_code import Answering, played
from support.templates import template_named
from support.tiny_model import tiny_model
from support.verl_runs import main_ppo
from verl_ext.popmask import pack_forest
from verl_ext.warmup.cloning import fit

pytestmark = pytest.mark.slow

TASKS = [ROOT / "examples" / name for name in ("tools/ledger.yaml", "agents/researcher.yaml", "agents/smol.yaml")]
TASKS += ["memory_easy_mask", "memory_easy_fold", ROOT / "tests/trainer/eager_compact.yaml"]
RULES = ("memory_easy_mask", "memory_easy_fold", "eager_compact")
BRANCH, RETURN = "<branch>mentor</branch>", "<return>Ki</return>"
SEARCH = write_call("search", {"query": "mentor of Gannet"})
REPLIES = {
    "ledger": [
        SEARCH + write_call("calculate", {"left": 5, "operation": "*", "right": 90}),
        write_call("to_pounds", {"kilograms": 450}),
        write_call("summary", {"facts": "450 kg"}),
        write_call("backtrack", {"reason": "wrong ship"}),
        "661.4",
    ],
    "researcher": ["mentor", "rival", "founder"],
    "smol": [SEARCH, SEARCH, write_call("final_answer", {"answer": "Ki"})],
    **dict.fromkeys(RULES, ("<search>mentor rival seat</search>", BRANCH, BRANCH, RETURN, RETURN, "Ki it is")),
}


def train_a_caller(folder):
    """A model that picks among `REPLIES` at random. Each is one token, so a few steps teach them."""
    rng, transcripts = random.Random(0), []
    for task in (load_task(path, max_turns=5) for path in TASKS):
        policy = Answering(lambda prompt, task=task: rng.choice(REPLIES[task.spec.task]))
        transcripts += [played(task, policy, instance) for instance in task.instances("train")[:5]]

    def tokenizer_of(bpe):
        ends = {"eos_token": "<|im_end|>", "pad_token": "<|pad|>"}
        return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, chat_template=template_named("qwen2_5"), **ends)

    def prompts(transcript, tokenizer):
        numbers = range(len(transcript.turns))
        return [encode_prompt(transcript.context(n), tokenizer, {}, tools=transcript.schemas(n)) for n in numbers]

    bpe = ByteLevelBPETokenizer()
    texts = [prompts(transcript, tokenizer_of(bpe))[-1].text for transcript in transcripts]
    bpe.train_from_iterator(texts, 1500, show_progress=False, special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"])
    tokenizer = tokenizer_of(bpe)
    tokenizer.add_tokens([reply for replies in REPLIES.values() for reply in replies])
    rows = []
    for transcript in transcripts:
        replies = [tokenizer.encode(turn.reply + tokenizer.eos_token) for turn in transcript.turns]
        rows.append(
            pack_forest(zip([prompt.ids for prompt in prompts(transcript, tokenizer)], replies, strict=True)).row
        )
    torch.set_num_threads(1)
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "eos_token_id": tokenizer.eos_token_id}
    model = tiny_model(attention="pop_mask", bos_token_id=None, **shape)
    fit(model, rows, steps=150, batch_size=1, rate=2e-2, muon=False, seed=0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def overrides(model, tasks):
    return [
        f"ext.tasks=[{','.join(map(str, tasks))}]",
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.rollout.n=3",
        "data.train_batch_size=16",  # all of their training instances
        "data.val_max_samples=6",
        "trainer.total_training_steps=1",
        "ext.rejection.rule=none",
        "ext.max_turns=8",
        "ext.max_tokens=4",
        "ext.env.train_size=2",
        "ext.transcript_freq=1",
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = train_a_caller(tmp_path_factory.mktemp("model"))
    run = main_ppo(tmp_path_factory.mktemp("run"), *overrides(model, TASKS))
    assert run.code == 0, run.output
    run.rows = [row for path in run.folder.glob("checkpoints/*/*/transcripts/train*") for row in read_rows(path)]
    run.transcripts = [Transcript.model_validate(row) for row in run.rows]
    return run


def test_the_trainer_agrees_with_the_sampler_on_every_task(run):
    step = run.steps[1]
    assert {transcript.task for transcript in run.transcripts} == set(REPLIES)
    assert step["ext/logprob_gap_mean_after_pop"] <= step["ext/logprob_gap_max"] < 1e-3
    assert (step["ext/failed_episodes"], step["actor/grad_norm"] > 0) == (0, True)


def test_the_tools_were_called_the_stack_popped_and_the_users_reward_counted(run):
    ledgers = [transcript for transcript in run.transcripts if transcript.task == "ledger"]
    turns = [turn for transcript in ledgers for turn in transcript.turns]
    assert {"450", "992.1"} <= {call.result for turn in turns for call in turn.written_calls}
    assert any(turn.popped for turn in turns)
    assert 0.1 in {transcript.score for transcript in ledgers}


@pytest.mark.parametrize("task", RULES)
def test_replies_that_follow_an_edit_of_each_rule_are_trained(run, task):
    after_an_edit = [
        advantage
        for transcript, row in zip(run.transcripts, run.rows, strict=True)
        for turn, advantage in zip(transcript.turns, row["training"]["advantages"][1:], strict=False)
        if transcript.task == task and turn.is_edit
    ]
    assert any(after_an_edit)
    assert 0 < run.steps[1][f"ext/{task}/uncached_input_tokens"] < run.steps[1][f"ext/{task}/input_tokens"]


@pytest.mark.parametrize("task", ["researcher", "smol"])
def test_each_agent_searched_and_made_several_calls(run, task):
    own = [transcript for transcript in run.transcripts if transcript.task == task]
    assert any(transcript.metrics["searches"] and len(transcript.turns) > 1 for transcript in own)
