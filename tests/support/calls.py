"""Random episodes with nested pops, and the oracle that runs each of their contexts by itself."""

import random

import torch
from hypothesis import strategies as st


def random_calls(seed, steps=12):
    rng = random.Random(seed)

    def tokens(most):
        return [rng.randrange(3, 64) for _ in range(rng.randint(1, most))]

    stack, calls = [tokens(12)], []
    for step in range(steps):
        sampled = tokens(5)
        calls.append(([token for entry in stack for token in entry], sampled))
        if step % 4 == 3 or rng.random() < 0.2:
            del stack[rng.randint(1, max(1, len(stack) - 1)) :]
        if rng.random() < 0.9:  # otherwise the next branch starts with a sampled token
            stack.append(sampled + tokens(8))
    return calls


@st.composite
def trees(draw, longest=12):
    """The depths of a packed sequence."""
    depths = []
    for _ in range(draw(st.integers(1, 7))):
        first = draw(st.integers(0, depths[-1] + 1 if depths else 0))
        depths += range(first, first + draw(st.integers(1, longest)))
    return torch.tensor(depths)


def separate_outputs(model, calls):
    """The model's output at the token before each sampled token."""
    return torch.cat(
        [
            model(torch.tensor([prompt + sampled]), use_cache=False).logits[0, len(prompt) - 1 : -1]
            for prompt, sampled in calls
        ]
    )


def separate_log_probs(model, calls):
    sampled = torch.tensor([token for _, tokens in calls for token in tokens])
    return separate_outputs(model, calls).log_softmax(-1).gather(1, sampled[:, None])[:, 0]


def random_group(seed, size=3):
    """Episodes with one prompt and unequal pops. The first two start alike, and part ways after a pop."""
    question = [3 + (seed + i) % 61 for i in range(9)]
    episodes = [random_calls(seed * size + i, steps=2 + 4 * i) for i in range(size)]
    episodes[0] = episodes[1][:5] + episodes[0]
    return [[(question + prompt, sampled) for prompt, sampled in calls] for calls in episodes]


@torch.no_grad()
def separate_scores(model, prompts, continuations, temperature):
    """The log-probability of each continuation (rows) after each prompt (columns), by a forward pass each."""

    def score(prompt, ids):
        logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1] / temperature
        return float(logits.log_softmax(-1)[range(len(ids)), list(ids)].sum())

    return torch.tensor([[score(prompt, ids) for prompt in prompts] for ids in continuations]).numpy()
