"""Tiny models, made on the spot."""

import random
import re

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ragen_tasks.spec import load_spec
from support.families import SHAPE
from verl_ext.popmask import pack

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each reply, with its weights while there is no search on the stack and while there is one. A policy that depends on
# this is one that a missing pop mask misleads.
REPLIES = {
    "<plan>look it up</plan>": (1, 1),
    "<think>hmm</think>": (1, 6),
    "<search>mentor rival founder leader</search>": (3, 0),
    "<search>employer mayor seat</search>": (3, 0),
    "<backtrack>dead end</backtrack>": (0, 4),
    "<think>so far</think><summary>some facts</summary>": (0, 4),
    "<conclusion>yes</conclusion>": (0, 2),
    "<conclusion>no</conclusion>": (0, 2),
}


def tiny_model(model_type="llama", attention="sdpa", **config):
    """Random weights, large enough that the context matters, and the same for every attention."""
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **{**SHAPE, **config}), attn_implementation=attention
    )


def tiny_tokenizer(texts):
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, 700, show_progress=False, special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=CHATML
    )


def train_tiny_agent(folder, task=None, instances=None, replies=REPLIES, **shape):
    """Clone a policy that picks among `replies` at random, by default on made-up worlds."""
    rng = random.Random(0)
    task = task or load_spec("agentic_rag_mini", {"max_turns": 5, "env": {"train_size": 1000, "top_k": 1}}).open()
    transcripts = []
    for instance in instances or task.instances("train"):
        episode = task.start(instance, 0)
        while not episode.done:
            searched = any(turn.actions == ["search"] for turn in episode.transcript.stack())
            episode.step(*rng.choices(list(replies), [weights[searched] for weights in replies.values()]))
        transcripts.append(episode.transcript)
    return clone(folder, transcripts, **shape)


def train_tiny_gamer(folder):
    """Clone a policy that writes random valid actions in each of the four games, and summaries in the shop."""
    rng, transcripts = random.Random(0), []
    for name in ("ragen_bandit", "ragen_sokoban", "ragen_frozenlake", "ragen_webshop_mini"):
        memory = "stack" if name == "ragen_webshop_mini" else "full"
        task = load_spec(name, {"train_size": 150, "max_turns": 3, "memory": memory}).open()
        for instance in task.instances("train"):
            episode = task.start(instance, 0)
            while not episode.done:
                if memory == "stack" and episode.transcript.turns and rng.random() < 0.5:
                    episode.step("<summary>hand cream</summary>")
                    continue
                if name == "ragen_webshop_mini":
                    labels = re.findall(r"click\[[^]]+]", episode.messages()[-1]["content"].rpartition("Actions:")[2])
                    actions = [labels[-1]] if labels else ["search[hand cream]"]
                    actions += ["click[Buy Now]"] * (bool(labels) and rng.random() < 0.5)
                else:
                    actions = rng.choices(
                        episode.environment.words.words, k=1 if name == "ragen_bandit" else rng.randint(2, 4)
                    )
                episode.step(episode.format.write("answer", *actions))
            transcripts.append(episode.transcript)
    rng.shuffle(transcripts)
    return clone(folder, transcripts)


def clone(folder, transcripts, **shape):
    torch.set_num_threads(1)  # at this size, threads only wait for each other, and on a busy machine for minutes
    tokenizer = tiny_tokenizer(f"{m['role']}\n{m['content']}" for t in transcripts for m in t.context())
    model = tiny_model(
        attention="pop_mask",
        vocab_size=len(tokenizer),
        hidden_size=48,
        initializer_range=0.02,
        max_position_embeddings=4096,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **shape,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, len(transcripts))
    for transcript in transcripts:
        row = pack(
            (
                tokenizer.apply_chat_template(transcript.context(i), add_generation_prompt=True)["input_ids"],
                tokenizer.encode(turn.reply + tokenizer.eos_token),
            )
            for i, turn in enumerate(transcript.turns)
        )
        labels = row.input_ids.masked_fill(~row.loss_mask, -100)
        model(row.input_ids[None], position_ids=row.position_ids[None], labels=labels[None]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
