"""Several questions as one instance, as in MEM1's multi-objective question answering (Zhou et al., 2025)."""

import re
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from statistics import fmean

from ragen_tasks.envs.qa.outcome import Normalization, answer_scores
from ragen_tasks.episode import Instance

_SEPARATOR = re.compile("[;\uff1b]")
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_POOLED = ("passages", "supporting")
_SHARED = ("pool", "source")


def in_groups(questions: Sequence[Instance], sizes: Sequence[int]) -> Iterator[Instance]:
    """Consecutive questions joined, as many at a time as `sizes` say in turn. A remainder is left out."""
    remaining = iter(questions)
    for size in cycle(sizes):
        group = list(islice(remaining, size))
        if len(group) < size:
            return
        yield joined(group)


def joined(questions: Sequence[Instance]) -> Instance:
    """One instance that asks all the questions, and keeps each under `objectives`. Their passages are pooled.

    >>> both = joined([
    ...     {"id": "1", "question": "Who", "answers": ["Ada", "Lovelace"]},
    ...     {"id": "2", "question": "When?", "answers": ["1843"]},
    ... ])
    >>> both["question"], both["answers"]
    ('Who?; When?', ['Ada; 1843'])
    """
    first, last = questions[0], questions[-1]
    instance: Instance = {
        "id": first["id"] if len(questions) == 1 else f"{first['id']}..{last['id']}",
        "question": "; ".join(_as_question(question["question"]) for question in questions),
        "answers": ["; ".join(_SEPARATOR.sub(" ", question["answers"][0]) for question in questions)],
        "objectives": [{key: value for key, value in own.items() if key != "passages"} for own in questions],
    }
    for key in _POOLED:
        if pairs := dict.fromkeys(tuple(pair) for question in questions for pair in question.get(key, ())):
            instance[key] = [list(pair) for pair in pairs]
    for key in _SHARED:
        if key in first and all(question.get(key) == first[key] for question in questions):
            instance[key] = first[key]
    return instance


def scores_of(answer: str | None, instance: Instance, normalization: Normalization) -> dict[str, float]:
    """`em`, `f1` and `contains` of a final answer. With objectives they are means, and `em_sum` and `f1_sum` sums.

    The answer is split at semicolons and scored by position. A missing part scores 0, and surplus parts count as
    part of the last.
    """
    if "objectives" not in instance:
        return answer_scores(answer, instance["answers"], normalization)
    objectives = instance["objectives"]
    parts: list[str | None] = [] if answer is None else [*_SEPARATOR.split(answer)]
    last = len(objectives) - 1
    parts[last:] = [" ".join(filter(None, parts[last:]))] if len(parts) > last else []
    parts += [None] * (len(objectives) - len(parts))
    each = [answer_scores(part, own["answers"], normalization) for part, own in zip(parts, objectives, strict=True)]
    means = {name: fmean(scores[name] for scores in each) for name in each[0]}
    return means | {f"{name}_sum": sum(scores[name] for scores in each) for name in ("em", "f1")}


def _as_question(text: str) -> str:
    return text if text.endswith(_QUESTION_MARKS) else f"{text}?"
