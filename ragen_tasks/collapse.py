"""RAGEN-2's measure of template collapse: how much a policy's reasoning tells of the prompt that it answered.

Reasoning z_i, which followed the prompt x_c(i), is scored under each of N prompts:

    S[i, j]    = log p(z_i | x_j), over the number of z_i's tokens
    matched_i  = S[i, c(i)]
    marginal_i = log of the mean over j of exp(S[i, j])
    mi         = mean(matched - marginal)

The `_seq` figures do not divide by the length. They alone estimate a mutual information, which is at most log N.
"""

import re
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ragen_tasks.episode.chat.reasoning import prefilled, with_think_tags
from ragen_tasks.metrics import pass_at

Floats = NDArray[np.float64]
Ids = tuple[int, ...]
#: (prompts, continuations) -> the log-probability of each continuation (rows) after each prompt (columns)
CrossScorer = Callable[[Sequence[Ids], Sequence[Ids]], Floats]

SAMPLES = 64
STD_EPSILON = 1e-3

_REASONING = re.compile(r"(<think>)(.*?)</think>", re.DOTALL | re.IGNORECASE)


class PlayedTurn(NamedTuple):
    """One call of the policy."""

    prompt_ids: Sequence[int]
    reply: str


class ReasoningPair(NamedTuple):
    """Reasoning without its tags, and all that came before it."""

    prompt: Ids
    reasoning: Ids
    source: object  # pairs with the same source count as answers to one prompt


def collapse_metrics(
    groups: Sequence[Sequence[Sequence[PlayedTurn]]], tokenizer: Any, score: CrossScorer, samples: int, seed: int
) -> dict[str, float]:
    """`collapse_first_turn_*` and `collapse_any_turn_*`. Each is left out unless two prompts had reasoning.

    Args:
        groups: For each instance, its episodes' turns.
        tokenizer: The policy's.
        score: Runs the policy.
        samples: The most pieces of reasoning in each of the two samples.
        seed: For drawing them.
    """
    rng = Random(seed)
    episodes = [(instance, turns) for instance, group in enumerate(groups) for turns in group]
    firsts = [(turns[0], instance) for instance, turns in episodes if turns and _reasoning(turns[0])]
    with_reasoning = [own for _, turns in episodes if (own := list(filter(_reasoning, turns)))]
    drawn = {
        "first_turn": rng.sample(firsts, min(samples, len(firsts))),
        # An episode, and then one of its turns. Each draw is a prompt of its own.
        "any_turn": [
            (rng.choice(rng.choice(with_reasoning)), draw) for draw in range(samples if with_reasoning else 0)
        ],
    }
    metrics: dict[str, float] = {}
    for name, turns in drawn.items():
        pairs = [_pair(turn, source, tokenizer) for turn, source in turns]
        metrics |= {f"collapse_{name}_{figure}": value for figure, value in _figures(pairs, score).items()}
    return metrics


def information(log_probs: Floats, lengths: Sequence[int], own: Sequence[int]) -> dict[str, float]:
    """The formulas above. `log_probs[i, j]` is log p(z_i | x_j). z_i has `lengths[i]` tokens and the prompt `own[i]`.

    >>> round(information(np.log([[0.6, 0.2], [0.1, 0.3]]), [1, 1], [0, 1])["mi"], 4)  # log 1.5
    0.4055
    """
    assert log_probs.ndim == 2 and len(log_probs) == len(lengths) == len(own)
    figures: dict[str, float] = {}
    for suffix, scores in (("", log_probs / np.array(lengths)[:, None]), ("_seq", log_probs)):
        matched = scores[np.arange(len(own)), own]
        marginal = np.logaddexp.reduce(scores, axis=1) - np.log(scores.shape[1])
        mi = (matched - marginal).mean()
        named = {"mi": mi, "zscore": mi / (marginal.std() + STD_EPSILON), "marginal_std": marginal.std()}
        named |= {"conditional_entropy": -matched.mean(), "entropy": -marginal.mean()}
        figures |= {name + suffix: float(value) for name, value in named.items()}
    return figures


def retrieval_accuracy(log_probs: Floats, is_own: NDArray[np.bool_]) -> dict[str, float]:
    """How often one of a row's k likeliest prompts is its own, or equal to that, and how often a guess would be."""
    assert log_probs.shape == is_own.shape
    hits, prompts = np.take_along_axis(is_own, np.argsort(-log_probs, axis=1), axis=1), log_probs.shape[1]
    figures = {}
    for k in (1, 2, 4, 8):
        if k < prompts:
            figures[f"accuracy@{k}"] = float(hits[:, :k].any(axis=1).mean())
            figures[f"guessing@{k}"] = float(np.mean([pass_at(k, prompts, int(own)) for own in is_own.sum(axis=1)]))
    return figures


def _figures(pairs: Sequence[ReasoningPair], score: CrossScorer) -> dict[str, float]:
    prompt_of: dict[object, Ids] = {}
    for pair in pairs:
        prompt_of.setdefault(pair.source, pair.prompt)
    prompts, own = list(prompt_of.values()), [list(prompt_of).index(pair.source) for pair in pairs]
    distinct_prompts, distinct_texts = sorted(set(prompts)), sorted({pair.reasoning for pair in pairs})
    if len(distinct_prompts) < 2:
        return {}
    rows = [distinct_texts.index(pair.reasoning) for pair in pairs]
    columns = np.array([distinct_prompts.index(prompt) for prompt in prompts])
    log_probs = score(distinct_prompts, distinct_texts)[np.ix_(np.array(rows), columns)]
    figures = information(log_probs, [len(pair.reasoning) for pair in pairs], own)
    return figures | retrieval_accuracy(log_probs, columns[own][:, None] == columns) | {"samples": len(pairs)}


def _reasoning(turn: PlayedTurn) -> re.Match[str] | None:
    found = _REASONING.search(with_think_tags(turn.reply))
    return found if found and found[2].strip() else None


def _pair(turn: PlayedTurn, source: object, tokenizer: Any) -> ReasoningPair:
    found = _reasoning(turn)
    assert found
    opening = found[1] if found[1] in turn.reply else turn.reply.partition(found[2])[0]  # in the model's own marks
    if prefilled(tokenizer.decode(turn.prompt_ids[-16:])):
        opening = ""
    opening_ids, reasoning_ids = (tokenizer.encode(text, add_special_tokens=False) for text in (opening, found[2]))
    return ReasoningPair((*turn.prompt_ids, *opening_ids), tuple(reasoning_ids), source)


def in_parts(continuations: Sequence[Ids], tokens: int) -> list[list[Ids]]:
    """Consecutive runs of at most so many tokens, which bounds the logits of a pass. A longer one stands alone.

    >>> in_parts([(1, 2), (3,), (4, 5, 6, 7), (8,)], tokens=3)
    [[(1, 2), (3,)], [(4, 5, 6, 7)], [(8,)]]
    """
    parts: list[list[Ids]] = []
    for ids in continuations:
        if not parts or sum(map(len, parts[-1])) + len(ids) > tokens:
            parts.append([])
        parts[-1].append(ids)
    return parts
