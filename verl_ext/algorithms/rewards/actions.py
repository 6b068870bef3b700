"""Which actions of an episode go before a judge, and which earn nothing whatever a judge would say."""

import json
from collections.abc import Iterator, Sequence

from ragen_tasks.envs.qa.environment import SEARCH
from ragen_tasks.envs.qa.results import shown_passages
from ragen_tasks.episode import Instance, Transcript, Turn
from ragen_tasks.episode.memory import BACKTRACK, SUMMARY
from ragen_tasks.retrieval import Passage
from verl_ext.algorithms.rewards.cases import Case, PopCase, SearchCase, StackEntry, Step, StepsPop
from verl_ext.algorithms.rewards.words import share_a_run, terms

#: A summary with this many terms in a row from a passage is a copy. One quoted sentence has fewer.
_COPIED_RUN = 25

#: For one action: the case for a judge, the reward if no judge is needed, or None if the kind does not apply.
Claim = Case | float | None


def claims(transcript: Transcript, instance: Instance) -> dict[str, list[Claim]]:
    """The claims of each action to the retrieval reward and to the memory reward, in a task that has these."""
    if SEARCH.name in transcript.tools:
        return _claims_with_search(transcript, instance["question"])
    return {"memory": _claims_without_search(transcript)} if {BACKTRACK, SUMMARY} & set(transcript.tools) else {}


def queries_of(turn: Turn) -> str:
    """A line for each search of a turn. Parallel searches are rated as one."""
    return "\n".join(call.text for call in turn.calls if call.name == SEARCH.name)


def found_by(turn: Turn) -> tuple[Passage, ...]:
    """The passages that a turn's searches showed."""
    return tuple(dict.fromkeys(passage for call in turn.calls for passage in shown_passages(call)))


def backtracked(transcript: Transcript) -> set[int]:
    """The numbers of the turns that a backtrack removed, or whose result it removed."""
    pops = (popped for _, turn, _, popped in _stacks(transcript) if turn.memory_action == BACKTRACK)
    return {number for popped in pops for number in popped}


def _stacks(transcript: Transcript) -> Iterator[tuple[int, Turn, list[int], list[int]]]:
    """Each turn with its number, the numbers of the turns that stay under it, and of those that it pops.

    A turn that loses only its result counts as popped, since the result is what a judge weighs.
    """
    for number, turn in enumerate(transcript.turns):
        before = transcript.in_view(number)
        height = len(before) - turn.popped - turn.popped_result
        yield number, turn, before[:height], before[height:]


def _claims_with_search(transcript: Transcript, question: str) -> dict[str, list[Claim]]:
    """A passage is rewarded once when it is found, and at most once when it is popped."""
    turns = transcript.turns
    retrieval: list[Claim] = [None] * len(turns)
    memory: list[Claim] = [None] * len(turns)
    entries = [StackEntry(_action(turn), found_by(turn)) for turn in turns]
    found_at: dict[Passage, int] = {}
    pops = {BACKTRACK, SUMMARY} & set(transcript.tools)  # a summary that a rule asked for is not rated
    notes = set(terms(question))  # and the terms of earlier summaries
    for i, turn, staying, popped in _stacks(transcript):
        context, text = tuple(entries[j] for j in staying), turn.note or ""
        if query := queries_of(turn):
            new = tuple(passage for passage in entries[i].passages if passage not in found_at)
            retrieval[i] = SearchCase(question, context, tuple(found_at), query, new) if new else 0.0
            found_at |= dict.fromkeys(new, i)
        elif turn.memory_action in pops and not _merges_summaries(turn, [turns[j] for j in popped]):
            seen = tuple(passage for passage, j in found_at.items() if j not in popped)
            pop = PopCase(question, context, seen, tuple(entries[j] for j in popped), turn.memory_action, text)
            is_idle = len(seen) == len(found_at)
            if is_idle and any(call.name != SEARCH.name for j in popped for call in turns[j].calls):
                continue  # it pops what other tools gave, which the judges of passages cannot rate
            if turn.memory_action == SUMMARY:
                sources = [passage.text for passage in pop.passages]
                is_idle = is_idle or set(terms(text)) <= notes or _copies(text, sources)
                notes.update(terms(text))
            memory[i] = 0.0 if is_idle else pop
    return {"retrieval": retrieval, "memory": memory}


def _claims_without_search(transcript: Transcript) -> list[Claim]:
    """A pop that removes no call of the environment earns nothing."""
    steps = [_step(turn) for turn in transcript.turns]
    memory: list[Claim] = [None] * len(steps)
    for i, turn, staying, popped in _stacks(transcript):
        if turn.memory_action not in (BACKTRACK, SUMMARY) or _merges_summaries(
            turn, [transcript.turns[j] for j in popped]
        ):
            continue
        context, removed = tuple(steps[j] for j in staying), tuple(steps[j] for j in popped)
        pop = StepsPop(transcript.prompt, context, removed, turn.memory_action, turn.note or "")
        is_idle = not any(step.calls or step.wasted_calls for step in removed)
        if turn.memory_action == SUMMARY:
            is_idle = is_idle or _copies(pop.text, [step.observation for step in removed])
        memory[i] = 0.0 if is_idle else pop
    return memory


def _merges_summaries(pop: Turn, popped: Sequence[Turn]) -> bool:
    """Whether a summary joins several into one that is no longer. That keeps a context bounded, and is not rated."""
    if len(popped) < 2 or any(turn.memory_action != SUMMARY for turn in [pop, *popped]):
        return False
    return 0 < len(terms(pop.note or "")) <= sum(len(terms(turn.note or "")) for turn in popped)


def _action(turn: Turn) -> str:
    """As it stands in the context. Native function calls are no part of a message's text."""
    calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in turn.written_calls)
    return "\n".join(filter(None, [turn.kept, *calls]))


def _step(turn: Turn) -> Step:
    effective = tuple(call.text for call in turn.calls if call.had_effect)
    return Step(_action(turn), turn.observation, effective, len(turn.calls) - len(effective))


def _copies(summary: str, sources: Sequence[str]) -> bool:
    """Whether a summary is no shorter than what it should shorten, or copies a long run of it."""
    own, theirs = terms(summary), [terms(source) for source in sources]
    return len(own) >= sum(map(len, theirs)) or any(share_a_run(own, source, _COPIED_RUN) for source in theirs)
