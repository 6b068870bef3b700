"""Which actions of an episode go before a judge, and which earn nothing whatever a judge would say."""

from ragen_tasks.envs.qa.episode import RagEpisode
from ragen_tasks.envs.qa.stack import Action
from ragen_tasks.episode.replies import parse_reply
from ragen_tasks.retrieval import Passage
from verl_ext.rewards.cases import Case, Entry, Pop, Search
from verl_ext.rewards.words import share_a_run, terms

#: A summary with this many terms in a row from a passage is a copy. One quoted sentence has fewer.
_COPIED_RUN = 25

#: For one action: the case for a judge, the reward if no judge is needed, or None if the kind does not apply.
Claim = Case | float | None


def claims(episode: RagEpisode) -> dict[str, list[Claim]]:
    """The claims of each action to the retrieval reward and to the memory reward.

    A passage is paid for once when it is found, and at most once when it is popped.
    """
    turns, question = episode.transcript.turns, episode.instance["question"]
    retrieval: list[Claim] = [None] * len(turns)
    memory: list[Claim] = [None] * len(turns)
    entries = [Entry(turn.kept, tuple(episode.shown.get(i, ()))) for i, turn in enumerate(turns)]
    found_at: dict[Passage, int] = {}
    stack: list[int] = []
    notes: set[str] = set()  # the terms of earlier summaries
    for i, turn in enumerate(turns):
        height = len(stack) - turn.popped
        stack, popped = stack[:height], stack[height:]
        context = tuple(entries[j] for j in stack)
        stack.append(i)
        block = parse_reply(turn.reply, episode.tags).block
        if block is None or not turn.well_formed:
            continue
        action = Action(turn.actions[0])
        if action is Action.SEARCH:
            new = tuple(passage for passage in dict.fromkeys(entries[i].passages) if passage not in found_at)
            retrieval[i] = Search(question, context, tuple(found_at), block.body, new) if new else 0.0
            found_at |= dict.fromkeys(new, i)
        elif action in (Action.BACKTRACK, Action.SUMMARY):
            seen = tuple(passage for passage, j in found_at.items() if j not in popped)
            pop = Pop(question, context, seen, tuple(entries[j] for j in popped), action, block.body)
            idle = len(seen) == len(found_at) or (action is Action.SUMMARY and _says_nothing(pop, notes))
            memory[i] = 0.0 if idle else pop
            notes.update(terms(block.body) if action is Action.SUMMARY else ())
    return {"retrieval": retrieval, "memory": memory}


def _says_nothing(summary: Pop, notes: set[str]) -> bool:
    """Whether a summary is empty, repeats the question or earlier summaries, or copies what it should shorten."""
    own = terms(summary.text)
    sources = [terms(passage.text) for passage in summary.passages]
    return (
        set(own) <= notes.union(terms(summary.question))
        or len(own) >= sum(map(len, sources))
        or any(share_a_run(own, source, _COPIED_RUN) for source in sources)
    )
