"""The process rewards of the AgenticRAG-R1 paper (arXiv 2608.29622), with no guard against farming but its budget."""

import json
from collections.abc import Sequence

from ragen_tasks.envs.qa.environment import CONCLUSION, SEARCH
from ragen_tasks.episode import Instance, Message, Transcript, Turn
from ragen_tasks.episode.formats.base import GO_AHEAD
from ragen_tasks.episode.memory import BACKTRACK, SUMMARY
from ragen_tasks.episode.transcript import REMOVED, unfolded
from verl_ext.algorithms.rewards.actions import Claim, found_by, queries_of
from verl_ext.algorithms.rewards.cases import Case, PaperPop, PaperSearch
from verl_ext.algorithms.rewards.words import rouge_l, terms


def format_reward(turn: Turn) -> float:
    """Equation 4: 1 for a valid conclusion, 0.5 for any other valid action, and otherwise 0."""
    if not turn.well_formed:
        return 0.0
    return 1.0 if CONCLUSION.name in turn.actions else 0.5


def claims(transcript: Transcript, instance: Instance) -> dict[str, list[Claim]]:
    """Equations 5 and 6: every search that found something and every pop goes before the judge."""
    question, turns = instance.get("question") or transcript.prompt, transcript.turns
    retrieval: list[Claim] = [None] * len(turns)
    memory: list[Claim] = [None] * len(turns)
    for number, turn in enumerate(turns):
        if query := queries_of(turn):
            retrieval[number] = PaperSearch(question, query, found) if (found := found_by(turn)) else 0.0
        elif turn.memory_action in (BACKTRACK, SUMMARY):
            reasoning = tuple(earlier.reply for earlier in turns[: number + 1])
            before, after = _stack(transcript, number), _stack(transcript, number + 1)
            memory[number] = PaperPop(question, reasoning, before, turn.memory_action, turn.note or "", after)
    every = {"retrieval": retrieval} if SEARCH.name in transcript.tools else {}
    return every | ({"memory": memory} if {BACKTRACK, SUMMARY} & set(transcript.tools) else {})


def _stack(transcript: Transcript, after: int) -> tuple[str, ...]:
    """The actions and observations above the prompt, after that many turns."""
    entries = map(_text, unfolded(transcript.context(after))[len(unfolded(transcript.context(0))) :])
    return tuple(entry for entry in entries if entry not in ("", GO_AHEAD, REMOVED))


def _text(message: Message) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if "tool_calls" in message else ""
    return message["content"] + calls


class RougeJudge:
    """The paper's ablation without an LLM: a search earns a ROUGE-L, and any pop that has something to pop earns 1.

    The paper does not say between which texts. Here it is the question and the closest passage.
    """

    def rate(self, cases: Sequence[Case]) -> list[float]:
        return list(map(self._rating, cases))

    def _rating(self, case: Case) -> float:
        if isinstance(case, PaperPop):
            return float(bool(case.before))
        assert isinstance(case, PaperSearch)
        return max(rouge_l(terms(case.question), terms(" ".join(passage))) for passage in case.passages)
