"""How an answer compares with the gold answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from statistics import fmean
from typing import Literal

from ragen_tasks.data.questions.question import SEPARATOR, Question
from ragen_tasks.envs.qa.normal_forms import squad_words, strict_words

Normalization = Literal["squad", "strict"]

#: An answer gets its best score under any reading, so "e-mail" is both "email" and "e mail".
_READINGS: dict[Normalization, list[Callable[[str], list[str]]]] = {
    "squad": [squad_words],
    "strict": [strict_words, partial(strict_words, join=True)],
}
_VERDICTS = (["yes"], ["no"], ["noanswer"])


def answer_scores(answer: str | None, gold_answers: Sequence[str], normalization: Normalization) -> dict[str, float]:
    """`em`, `f1` and `contains`, each the best over the gold answers.

    Args:
        answer: The final answer. None scores 0.
        gold_answers: Any of them is right.
        normalization: `squad` for published sets, and `strict` where numbers and symbols must keep their meaning.

    >>> answer_scores("the Eiffel Tower, Paris", ["Paris", "Eiffel Tower"], "squad")
    {'em': 0.0, 'f1': 0.8, 'contains': 1.0}
    >>> [answer_scores("125", ["12.5"], normalization)["em"] for normalization in ("squad", "strict")]
    [1.0, 0.0]
    """
    best = {"em": 0.0, "f1": 0.0, "contains": 0.0}
    if answer is None:
        return best
    for words_of in _READINGS[normalization]:
        words = words_of(answer)
        for gold in gold_answers:
            if gold_words := words_of(gold):
                scores = _compare(words, gold_words)
            else:  # "The The" has an empty normal form, which "?" would match, so it is compared as written
                scores = dict.fromkeys(best, float(answer.lower().split() == gold.lower().split()))
            best = {name: max(best[name], scores[name]) for name in best}
    return best


def scores_of(answer: str | None, question: Question, normalization: Normalization) -> dict[str, float]:
    """`answer_scores` of a final answer. Of joined questions they are means, and `em_sum` and `f1_sum` sums.

    The answer is then split at semicolons and scored by position. A missing part scores 0, and surplus parts count as
    part of the last.
    """
    if not question.objectives:
        return answer_scores(answer, question.answers, normalization)
    last = len(question.objectives) - 1
    parts = [] if answer is None else SEPARATOR.split(answer)
    if len(parts) > last:
        parts[last:] = [" ".join(filter(None, parts[last:]))]
    each = [answer_scores(part, own.answers, normalization) for part, own in zip_longest(parts, question.objectives)]
    means = {name: fmean(scores[name] for scores in each) for name in each[0]}
    return means | {f"{name}_sum": sum(scores[name] for scores in each) for name in ("em", "f1")}


def _compare(words: list[str], gold_words: list[str]) -> dict[str, float]:
    """As in HotpotQA's and FlashRAG's scorers, a yes or no on either side makes F1 all or nothing."""
    em = float(words == gold_words)
    shared = (Counter(words) & Counter(gold_words)).total()
    is_verdict = words in _VERDICTS or gold_words in _VERDICTS
    return {
        "em": em,
        "f1": em if is_verdict else 2 * shared / (len(words) + len(gold_words)),
        "contains": float(f" {' '.join(gold_words)} " in f" {' '.join(words)} "),
    }
