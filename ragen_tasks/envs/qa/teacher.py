"""A scripted player of question tasks.

The gold answers and evidence tell it which part of its context matters, and nothing more: every name, query, finding
and answer that it writes is in view at that turn. Where that is not enough to win, it stops, and the episode is left
unfinished.
"""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from random import Random

from ragen_tasks.data.questions.question import Hop, Question
from ragen_tasks.envs.qa import clues
from ragen_tasks.envs.qa.environment import CONCLUSION, SEARCH, THINK
from ragen_tasks.envs.qa.results import shown_passages, support_recall
from ragen_tasks.episode import Episode
from ragen_tasks.episode.editor import as_note
from ragen_tasks.episode.memory import BACKTRACK, BRANCH, PLAN, RETURN, SUMMARY, has_open_branch
from ragen_tasks.retrieval import Passage

#: How often it spends a spare turn on summing up a finding, on a plan at the start, and on a thought at the end.
SUMMARY_RATE, PLAN_RATE, THINK_RATE = 0.5, 0.2, 0.2
_CHARS_PER_TOKEN = 3  # a low estimate, so that an optional note fits in a reply
_MAX_MISSES = 3  # searches in a row that bring nothing
_VERDICTS = ("yes", "no")


class _Stuck(Exception):
    """The next step needs something that is not in view, or a turn that is not left."""


class QuestionTeacher:
    """With the probability `mistakes`, it gives a finding as the final answer."""

    def __init__(self, episode: Episode, question: Question, rng: Random, mistakes: float) -> None:
        self._episode, self._rng, self._mistakes = episode, rng, mistakes
        self._objectives = question.parts
        self._answers: list[str] = []
        # What it has found out for each objective so far: in all, and since its last summary.
        self._known: list[str] = []
        self._recent: list[str] = []
        self._summaries = 0
        self._next = ""  # the text of the action that it has just written

    def replies(self) -> Iterator[str]:
        """Each is asked for once the last has been played."""
        with suppress(_Stuck):
            for reply in self._play():
                if tag := self._episode.asked:
                    answers = [f"Answer {number}: {answer}." for number, answer in enumerate(self._answers, 1)]
                    notes = _joined([*answers, *self._known[len(answers) :], self._next])
                    yield as_note(tag, f" {self._episode.format.escape(notes)}")
                yield reply

    def _play(self) -> Iterator[str]:
        can_search = SEARCH.name in self._episode.format.tools
        if can_search:
            yield from self._perhaps(PLAN.name, PLAN_RATE, self._plan(), _least_searches(self._objectives[0]))
        for objective in self._objectives:
            self._known.append("")
            self._recent.append("")
            if not can_search:
                answer = self._answer_in(self._episode.transcript.prompt, objective)
            elif objective.path:
                answer = yield from self._follow_path(objective.path)
            else:
                answer = yield from self._gather_evidence(objective)
            if answer is None:
                raise _Stuck
            self._answers.append(answer)
            if can_search and len(self._answers) < len(self._objectives):
                yield from self._perhaps_sum_up(_least_searches(self._objectives[len(self._answers)]))
                yield from self._perhaps_merge_summaries()
        if can_search and self._sees_every_word(_joined(self._known)):
            yield from self._perhaps(THINK.name, THINK_RATE, _joined(self._known), searches_left=0)
        yield self._conclude(self._answers)

    def _plan(self) -> str:
        steps = []
        for objective in self._objectives:
            steps += [hop.relation for hop in objective.path]
            names = map(clues.name_of, objective.supporting)
            steps += [name for name in names if clues.mentions(objective.text, name)]
        return f"Look up {', then '.join(steps) or 'what the question names'}."

    def _follow_path(self, path: Sequence[Hop]) -> Generator[str, None, str]:
        """A synthetic question's relations, one search each. It gives the name at the end."""
        summed_up = 0  # hops
        for done, hop in enumerate(path, 1):
            searches_left = _searches_along(path[done:])
            query = f"{hop.relation} of {hop.subject}"
            yield from self._perhaps_branch(query, _searches_along([hop]), searches_left)
            yield self._write(SEARCH.name, query, uses=[hop.subject])
            if hop.dead_end:
                yield from self._tell_apart(hop, hop.dead_end, searches_left)
            else:
                self._need(_fact([hop]))
                yield from self._perhaps_hurry(hop.target)
            self._known[-1], self._recent[-1] = _fact(path[:done]), _fact(path[summed_up:done])
            if done < len(path):
                yield from self._perhaps_sum_up(searches_left)
                summed_up = summed_up if self._recent[-1] else done
        return path[-1].target

    def _tell_apart(self, hop: Hop, dead_end: str, searches_left: int) -> Iterator[str]:
        """Of two names it checks the first, and backtracks if that is the false one."""
        start = f"The {hop.relation} of {hop.subject} is either"
        is_false = self._sees(f"{start} {dead_end}")
        first, second = (dead_end, hop.target) if is_false else (hop.target, dead_end)
        self._need(f"{start} {first} or {second}")
        yield from self._perhaps_hurry(first)
        self._known[-1] = _joined([self._known[-1], f"{start} {first} or {second}."])
        yield self._write(SEARCH.name, first)
        verdict = f"{first} is not real" if is_false else f"{first} is real"
        self._need(verdict, hop.target)
        if is_false:
            yield from self._perhaps(BACKTRACK, 1, verdict, searches_left)

    def _gather_evidence(self, objective: Question) -> Generator[str, None, str | None]:
        """Search until the supporting passages are found or, where none are labelled, one that has the answer."""
        question, supporting = objective.text, objective.supporting
        phrases = [*objective.answers, *map(clues.name_of, supporting)]
        missing, read = list(supporting), list[Passage]()
        tried: set[str] = set()
        misses = 0
        while misses < _MAX_MISSES and (query := self._next_query(question, missing, read, tried)):
            tried.add(query)
            yield from self._perhaps_branch(query, 1, len(missing[1:]))
            yield self._write(SEARCH.name, query)
            shown = [passage for call in self._episode.transcript.turns[-1].calls for passage in shown_passages(call)]
            if supporting:
                useful = [passage for passage in shown if support_recall(missing, [passage])]
                missing = [passage for passage in missing if not support_recall([passage], useful)]
            else:
                useful = [passage for passage in shown if _answers_in(" ".join(passage), objective)][:1]
                useful = useful or ([] if read else shown)  # the first results may lead to the answer
            if not useful:
                misses += 1
                yield from self._perhaps(BACKTRACK, 1, "that search did not help", max(len(missing), 1))
                continue
            misses, read = 0, read + useful
            findings = [clues.finding(passage, question, phrases) for passage in useful]
            self._known[-1] = _joined([self._known[-1], *findings])
            self._recent[-1] = _joined([self._recent[-1], *findings])
            if not missing and (answer := self._answer_in(f"{question} {self._known[-1]}", objective, read)):
                return answer
            if supporting and not missing:
                break
            yield from self._perhaps_hurry(clues.name_of(useful[0]) or question)
            if supporting:
                yield from self._perhaps_sum_up(len(missing))
        return None

    def _next_query(self, question: str, missing: list[Passage], read: list[Passage], tried: set[str]) -> str | None:
        for parts in clues.queries(question, missing, read):
            if (query := " ".join(parts)) not in tried and all(map(self._sees, parts)):
                return query
        return None

    def _answer_in(self, text: str, objective: Question, read: Sequence[Passage] = ()) -> str | None:
        """A gold answer that `text` mentions. A yes or no stands in no passage, and needs the labelled evidence."""
        if (first := objective.answers[0]).casefold() in _VERDICTS:
            return first if read and objective.supporting else None
        return next(iter(_answers_in(text, objective)), None)

    def _perhaps_sum_up(self, searches_left: int) -> Iterator[str]:
        tool, rate = (RETURN, 1) if has_open_branch(self._episode.transcript) else (SUMMARY, SUMMARY_RATE)
        for reply in self._perhaps(tool, rate, _joined(self._recent), searches_left):
            yield reply
            self._recent = [""] * len(self._recent)
            self._summaries += 1

    def _perhaps_branch(self, query: str, searches: int, searches_after: int) -> Iterator[str]:
        """Only where more work follows the branch, and a turn is left for its return."""
        has_more = searches_after or len(self._known) < len(self._objectives)
        if has_more and not has_open_branch(self._episode.transcript):
            yield from self._perhaps(BRANCH, 1, f"Look up {query}", searches + 1 + searches_after)

    def _perhaps_merge_summaries(self) -> Iterator[str]:
        """Where there are more summaries than objectives, some hold only steps on the way."""
        is_after_summary = self._episode.transcript.turns[-1].memory_action == SUMMARY
        if is_after_summary and self._summaries > len(self._answers):
            searches = _least_searches(self._objectives[len(self._answers)])
            for reply in self._perhaps(SUMMARY, SUMMARY_RATE, _joined(self._known), searches):
                yield reply
                self._summaries = len(self._answers)

    def _perhaps(self, tool: str, rate: float, text: str, searches_left: int) -> Iterator[str]:
        """A note, with the probability `rate`, if a turn is spare beside this objective's and the later ones'."""
        episode = self._episode
        later = self._objectives[len(self._answers) + 1 :]
        needed = searches_left + sum(map(_least_searches, later)) + 1
        is_spare = episode.max_turns - len(episode.transcript.turns) > needed
        fits = 0 < len(text) <= _CHARS_PER_TOKEN * episode.settings.max_tokens
        if tool in episode.format.tools and is_spare and fits and self._rng.random() < rate:
            yield self._write(tool, text)

    def _perhaps_hurry(self, answer: str) -> Iterator[str]:
        if self._rng.random() < self._mistakes:
            yield self._conclude([*self._answers, answer])

    def _conclude(self, answers: Sequence[str]) -> str:
        uses = [answer for answer in answers if answer.casefold() not in _VERDICTS]
        if len(self._objectives) > 1:
            answers = [answer.replace(";", " ") for answer in answers]
        return self._write(CONCLUSION.name, "; ".join(answers), uses)

    def _write(self, tool: str, text: str, uses: Sequence[str] = ()) -> str:
        episode, syntax = self._episode, self._episode.format
        if tool != CONCLUSION.name and len(episode.transcript.turns) + 1 + bool(episode.asked) >= episode.max_turns:
            raise _Stuck
        self._need(*uses)
        self._next = f"Next: {text}"
        findings = self._known if episode.memory.needs_notes else []
        if episode.memory.keeps_replies:
            said = "".join(turn.reply for turn in episode.transcript.stack())
            findings = [known for known in self._known if syntax.escape(known) not in said]
        notes = "".join(f"{known}\n" for known in findings if known)
        # With the space, a word is the same tokens as where it is copied from.
        return syntax.write_notes(syntax.escape(notes)) + syntax.write(tool, f" {syntax.escape(text)}")

    def _need(self, *phrases: str) -> None:
        if not all(map(self._sees, phrases)):
            raise _Stuck

    def _sees(self, phrase: str) -> bool:
        return clues.mentions(self._view(), phrase)

    def _sees_every_word(self, text: str) -> bool:
        view = self._view()
        return all(clues.mentions(view, word) for word in re.findall(r"\w+", text))

    def _view(self) -> str:
        transcript = self._episode.transcript
        texts = [transcript.prompt]
        for turn in transcript.stack():
            texts += [turn.kept, turn.observation]
            texts += [str(value) for call in turn.written_calls for value in call.arguments.values()]
        return "\n".join(texts)


def _least_searches(objective: Question) -> int:
    return _searches_along(objective.path) or len(objective.supporting) or 1


def _searches_along(path: Sequence[Hop]) -> int:
    return sum(1 + bool(hop.dead_end) for hop in path)


def _answers_in(text: str, objective: Question) -> list[str]:
    return [answer for answer in objective.answers if clues.mentions(text, answer)]


def _fact(hops: Sequence[Hop]) -> str:
    """Where consecutive hops lead: the rival of the mentor of Ada is Bo."""
    relations = " of the ".join(hop.relation for hop in reversed(hops))
    return f"The {relations} of {hops[0].subject} is {hops[-1].target}."


def _joined(texts: Sequence[str]) -> str:
    return " ".join(filter(None, texts))
