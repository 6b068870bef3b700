"""The scripted players behind a question task's floors and ceilings."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from ragen_tasks.baselines.budget import budget_in_words, counts_tokens, mean_costs, play_in_budget
from ragen_tasks.data.questions.question import Question
from ragen_tasks.envs.qa import guesses, reader
from ragen_tasks.envs.qa.scores import scores_of
from ragen_tasks.episode import Baseline, Bounds, Transcript
from ragen_tasks.episode.parts import memory_class

if TYPE_CHECKING:
    from ragen_tasks.envs.qa.task import RagTask

_GUESSERS = {
    "last option": (guesses.last_option, "exact: no search; the last option of a choice, yes, or the question's names"),
    "names": (guesses.names, "exact: no search; yes, or the question's names"),
}


def bounds(task: "RagTask", question: Question) -> Bounds:
    """The floor is the guess of the last option. On joined synthetic questions, the ceiling is the reader's."""
    floor = guesses.guessed(guesses.last_option, question, task.spec.normalization_of(question))["em"] == 1
    if not (question.objectives and _can_read(task, question) and counts_tokens(task)):
        return Bounds(float(floor))
    _, scores = read(task, question, _loses_turns(task))
    return Bounds(float(floor), float(scores["em"] == 1))


def baselines(task: "RagTask", questions: Sequence[Question]) -> list[Baseline]:
    """Both guessers and, on synthetic questions, the reader."""
    found = []
    for name, (rule, method) in _GUESSERS.items():
        scores = [guesses.guessed(rule, question, task.spec.normalization_of(question)) for question in questions]
        found.append(Baseline(name, _means(scores), method))
    if all(_can_read(task, question) for question in questions):
        found.append(_reader_baseline(task, questions, _loses_turns(task)))
        if task.spec.memory == "window":
            without = _reader_baseline(task, questions, restates=False)
            found.append(without._replace(name="reader, no notes", method="the same, but it restates nothing"))
    return found


def _reader_baseline(task: "RagTask", questions: Sequence[Question], restates: bool) -> Baseline:
    """The reader's scores and costs. With instances of several sizes, `em_nN` is its score on those of N questions."""
    transcripts, scores = zip(*(read(task, question, restates) for question in questions), strict=True)
    means = mean_costs(transcripts) | _means(scores)
    for grade in dict.fromkeys(transcript.grade for transcript in transcripts if transcript.grade):
        graded = [own for transcript, own in zip(transcripts, scores, strict=True) if transcript.grade == grade]
        means[f"em_{grade}"] = _means(graded)["em"]
    return Baseline("reader", means, f"sees only its context, and plays {budget_in_words(task)}")


def read(task: "RagTask", question: Question, restates: bool) -> tuple[Transcript, dict[str, float]]:
    """The reader's episode, and its scores had it concluded at the last turn that the budget allowed."""
    episode = task.episode(question.as_instance())
    transcript = play_in_budget(task, episode, reader.replies(episode, restates))
    answer = reader.best_answer(transcript.context(len(transcript.turns) - 1)) if transcript.turns else None
    return transcript, scores_of(answer, question, task.spec.normalization_of(question))


def _loses_turns(task: "RagTask") -> bool:
    """Whether turns leave the context unasked, so that the best play is to restate the findings in every reply."""
    return task.spec.memory != "full" and not memory_class(task.spec).pops_by_notes


def _can_read(task: "RagTask", question: Question) -> bool:
    """The reader knows only synthetic questions, in the built-in prompt and the format `tags`."""
    spec = task.spec
    is_standard = spec.format == "tags" and not (spec.agent or spec.prompt_template)
    return is_standard and all(part.path for part in question.parts)


def _means(scores: Sequence[dict[str, float]]) -> dict[str, float]:
    means = {name: fmean(own[name] for own in scores) for name in ("em", "f1")}
    return {"success_rate": fmean(own["em"] == 1 for own in scores), **means}
