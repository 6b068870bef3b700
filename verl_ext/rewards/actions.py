"""Which actions of an episode go before a judge, and which earn nothing whatever a judge would say."""

from collections.abc import Iterator, Sequence

from ragen_tasks.envs.qa.environment import SEARCH
from ragen_tasks.envs.qa.results import shown_passages
from ragen_tasks.episode import Instance, Transcript, Turn
from ragen_tasks.episode.memory import BACKTRACK, SUMMARY
from ragen_tasks.retrieval import Passage
from verl_ext.rewards.cases import Case, Entry, Pop, Search, Step, StepsPop
from verl_ext.rewards.words import share_a_run, terms

#: A summary with this many terms in a row from a passage is a copy. One quoted sentence has fewer.
_COPIED_RUN = 25

#: For one action: the case for a judge, the reward if no judge is needed, or None if the kind does not apply.
Claim = Case | float | None


def claims(transcript: Transcript, instance: Instance) -> dict[str, list[Claim]]:
    """The claims of each action to the retrieval reward and to the memory reward, in a task that has these."""
    if SEARCH.name in transcript.tools:
        return _claims_with_search(transcript, instance["question"])
    return {"memory": _claims_without_search(transcript)} if SUMMARY in transcript.tools else {}


def _stacks(transcript: Transcript) -> Iterator[tuple[int, Turn, list[int], list[int]]]:
    """Each turn with its number, the numbers of the turns that stay under it, and of those that it pops."""
    for number, turn in enumerate(transcript.turns):
        before = transcript.in_view(number)
        height = len(before) - turn.popped
        yield number, turn, before[:height], before[height:]


def _claims_with_search(transcript: Transcript, question: str) -> dict[str, list[Claim]]:
    """A passage is rewarded once when it is found, and at most once when it is popped."""
    turns = transcript.turns
    retrieval: list[Claim] = [None] * len(turns)
    memory: list[Claim] = [None] * len(turns)
    entries = [Entry(turn.kept, tuple(p for call in turn.calls for p in shown_passages(call))) for turn in turns]
    found_at: dict[Passage, int] = {}
    notes = set(terms(question))  # and the terms of earlier summaries
    for i, turn, staying, popped in _stacks(transcript):
        context, text = tuple(entries[j] for j in staying), turn.note or ""
        if SEARCH.name in turn.actions:
            new = tuple(passage for passage in dict.fromkeys(entries[i].passages) if passage not in found_at)
            retrieval[i] = Search(question, context, tuple(found_at), turn.calls[0].text, new) if new else 0.0
            found_at |= dict.fromkeys(new, i)
        elif turn.memory_action in (BACKTRACK, SUMMARY):
            seen = tuple(passage for passage, j in found_at.items() if j not in popped)
            pop = Pop(question, context, seen, tuple(entries[j] for j in popped), turn.memory_action, text)
            is_idle = len(seen) == len(found_at)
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
        if turn.memory_action not in (BACKTRACK, SUMMARY):
            continue
        context, removed = tuple(steps[j] for j in staying), tuple(steps[j] for j in popped)
        pop = StepsPop(transcript.prompt, context, removed, turn.memory_action, turn.note or "")
        is_idle = not any(step.calls or step.wasted_calls for step in removed)
        if turn.memory_action == SUMMARY:
            is_idle = is_idle or _copies(pop.text, [step.observation for step in removed])
        memory[i] = 0.0 if is_idle else pop
    return memory


def _step(turn: Turn) -> Step:
    effective = tuple(call.text for call in turn.calls if call.had_effect)
    return Step(turn.kept, turn.observation, effective, len(turn.calls) - len(effective))


def _copies(summary: str, sources: Sequence[str]) -> bool:
    """Whether a summary is no shorter than what it should shorten, or copies a long run of it."""
    own, theirs = terms(summary), [terms(source) for source in sources]
    return len(own) >= sum(map(len, theirs)) or any(share_a_run(own, source, _COPIED_RUN) for source in theirs)
