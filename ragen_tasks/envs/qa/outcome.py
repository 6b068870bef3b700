"""How an answer compares with the gold answers."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal

from ragen_tasks.envs.qa.normal_forms import squad_words, strict_words

Normalization = Literal["squad", "strict"]

#: An answer gets its best score under any reading, so "e-mail" is both "email" and "e mail".
_READINGS: dict[Normalization, list[Callable[[str], list[str]]]] = {
    "squad": [squad_words],
    "strict": [strict_words, partial(strict_words, join=True)],
}
_VERDICTS = (["yes"], ["no"], ["noanswer"])


def answer_scores(answer: str | None, gold_answers: Iterable[str], normalization: Normalization) -> dict[str, float]:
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
    gold_answers = list(gold_answers)
    for words_of in _READINGS[normalization]:
        words = words_of(answer)
        for gold in gold_answers:
            if gold_words := words_of(gold):
                scores = _compare(words, gold_words)
            else:  # "The The" has an empty normal form, which "?" would match, so it is compared as written
                scores = dict.fromkeys(best, float(answer.lower().split() == gold.lower().split()))
            best = {name: max(best[name], scores[name]) for name in best}
    return best


def normalize(answer: str) -> str:
    """SQuAD's normal form: lower case, with no ASCII punctuation, articles or extra spaces."""
    return " ".join(squad_words(answer))


def exact_match(answer: str, gold_answers: Iterable[str]) -> bool:
    """Whether `answer` equals any gold answer in SQuAD's normal form."""
    return bool(answer_scores(answer, gold_answers, "squad")["em"])


def token_f1(answer: str, gold_answers: Iterable[str]) -> float:
    """The best F1 over the gold answers, between the words of their normal forms in SQuAD's sense."""
    return answer_scores(answer, gold_answers, "squad")["f1"]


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
