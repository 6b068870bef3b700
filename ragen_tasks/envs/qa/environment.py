"""One question, and a retriever to answer it from."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ragen_tasks.data.questions.question import Question
from ragen_tasks.envs.qa import guesses
from ragen_tasks.envs.qa.results import SearchResult, search_r1_result, search_result, shown_passages, support_recall
from ragen_tasks.envs.qa.scores import scores_of
from ragen_tasks.episode import Environment, Opening, StepResult, StopReason, Tool, ToolCall, Transcript
from ragen_tasks.episode.memory import PLAN
from ragen_tasks.episode.parts import format_class
from ragen_tasks.episode.transcript import Check
from ragen_tasks.metrics import of_source
from ragen_tasks.retrieval import Passage
from ragen_tasks.retrieval.base import MAX_QUERY_CHARS
from ragen_tasks.utils.threads import gather

if TYPE_CHECKING:
    from ragen_tasks.envs.qa.spec import RagSpec

FindPassages = Callable[[str], Awaitable[list[Passage]]]

THINK = Tool("think", "reasoning", "notes a thought.", may_be_empty=True, is_note=True)
SEARCH = Tool("search", "query", "gets passages.")
CONCLUSION = Tool(
    "conclusion", "answer", "gives the final answer, in as few words as possible.", aliases=("answer",), is_final=True
)

_BY_SOURCE = ("em", "f1", "contains")


class QuestionEnvironment(Environment):
    """Answer a question, with search or, as a baseline, without.

    Actions: `search` and `conclusion`. `plan` and `think` only write to the context.

    Observation: the passages that a search found. There is no state.

    Rewards: the conclusion's `outcome`, and nothing before.

    Ending: at the conclusion. An exact match is a success, or under `outcome: contains`, a gold answer inside it.
    """

    def __init__(self, spec: "RagSpec", question: Question, search: FindPassages | None) -> None:
        self._spec, self._question, self._search = spec, question, search
        self._normalization = spec.normalization_of(question)
        self._given: SearchResult | None = None  # what the one search of plain RAG found
        self._waited = 0.0

    async def reset(self) -> Opening:
        spec, question = self._spec, self._question.text
        if spec.env.mode == "plain_rag":
            self._given = await self._find(question)
        asked, form = "the question", ""
        if (count := len(self._question.objectives)) > 1:
            asked, form = f"all {count} questions", " Give the answers together, in order, separated by semicolons."
        limit = f"at most {spec.max_turns} {'steps' if format_class(spec).is_running_text else 'replies'}"
        if spec.env.mode == "agent":
            tools = [PLAN, THINK, SEARCH, CONCLUSION]
            rules = f"Answer {asked} in {limit}.{form}"
        else:
            tools = [replace(THINK, description=""), CONCLUSION]
            given = f"Passages that may help:\n{self._given.text}\n\n" if self._given else ""
            how = limit if spec.tools else "as few words as possible"
            rules = f"{given}Answer {asked} in {how}.{form}"
        essentials = {"passages": self._given.text, "question": question} if self._given else {"question": question}
        shown = "\n".join(essentials.values()) if spec.prompt == "short" else f"Question: {question}"
        return Opening(tools, rules=rules, question=shown, essentials=essentials)

    async def step(self, calls: Sequence[ToolCall], is_last_turn: bool) -> StepResult:
        result = StepResult(calls=list(calls), actions=[call.name for call in calls])
        if calls and calls[0].name == CONCLUSION.name:
            scores, outcome = self._scores(calls[0].text), self._spec.outcome
            result.answer, result.stop_reason = calls[0].text, StopReason.FINISHED
            result.reward = scores.get(outcome, 0.0)  # a judge or a function scores the episode later
            result.success = scores["contains" if outcome == "contains" else "em"] == 1
        elif not is_last_turn:
            for call, found in zip(calls, await gather(self._find(call.text) for call in calls), strict=True):
                passages: list[Any] = [list(passage) for passage in found.passages]
                call.data = {"passages": passages}
                result.results.append(found.text)
        return result

    def finish(self, transcript: Transcript) -> None:
        question, scores = self._question, self._scores(transcript.answer)
        transcript.metrics |= {
            **scores,
            **of_source(question.source, {name: scores[name] for name in _BY_SOURCE if name in scores}),
            "searches": float(self._searches(transcript)),
            "pops": float(sum(turn.is_pop for turn in transcript.turns)),
        }
        wanted, got = " | ".join(question.answers), transcript.answer or ""
        transcript.checks = [Check(name="exact match", wanted=wanted, got=got, met=scores["em"] == 1)]
        if transcript.grade:
            transcript.metrics |= {f"{name}_{transcript.grade}": scores[name] for name in ("em", "f1")}
        if not question.is_synthetic:  # of which nothing can be guessed
            transcript.metrics["f1_floor"] = guesses.guessed(guesses.names, question, self._normalization)["f1"]
        if question.supporting:
            seen = [passage for turn in transcript.turns for call in turn.calls for passage in shown_passages(call)]
            seen += self._given.passages if self._given else []
            transcript.metrics["support_recall"] = support_recall(question.supporting, seen)

    def counts(self, transcript: Transcript) -> dict[str, float]:
        searches = {} if self._search is None else {"searches": self._searches(transcript)}
        return {**searches, "retrieval_seconds": self._waited}

    async def _find(self, query: str) -> SearchResult:
        assert self._search
        started = time.monotonic()
        passages = await self._search(query[:MAX_QUERY_CHARS])
        self._waited += time.monotonic() - started
        if self._spec.is_search_r1:
            return search_r1_result(passages)
        return search_result(passages, self._spec.env.max_result_chars)

    def _scores(self, answer: str | None) -> dict[str, float]:
        scores = scores_of(answer, self._question, self._normalization)
        return {name: score for name, score in scores.items() if name != "contains" or name == self._spec.outcome}

    def _searches(self, transcript: Transcript) -> int:
        searches = sum(turn.actions.count(SEARCH.name) for turn in transcript.turns)
        return searches + (self._given is not None)
