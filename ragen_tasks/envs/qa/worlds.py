"""Synthetic multi-hop questions. Each has a world of its own, so no answer can be known or memorised."""

import random
from collections.abc import Iterator
from functools import cache
from itertools import product

from ragen_tasks.data.questions.question import Hop, Question
from ragen_tasks.retrieval import Passage

# What can be asked of each sort of thing, and the sort of the answer.
_RELATIONS = {
    "person": {"mentor": "person", "rival": "person", "birthplace": "town", "employer": "guild"},
    "town": {"founder": "person", "mayor": "person", "neighbour": "town"},
    "guild": {"leader": "person", "seat": "town", "supplier": "guild"},
}
_SYLLABLES = ["".join(pair) for pair in product("bdfgklmnprtvz", "aiou")]


def make_world(seed: str, hops: int, distractors: int, dead_end_rate: float, names: int | None = None) -> Question:
    """A question that follows `hops` relations from a named thing, with the passages of its world.

    Each hop has one passage with the fact, and `distractors` with a fact that shares its subject or its relation.
    With probability `dead_end_rate` the fact offers two names. Only a search for a name shows whether it is the false
    one, and then there is nothing to keep: the place for a backtrack. With `names`, all worlds draw on one list of so
    many names, which a tiny model's tokenizer can hold as one token each.
    """
    rng = random.Random(seed)
    used: set[str] = set()

    def new_name() -> str:
        while (name := rng.choice(_name_list(names)) if names else _name(rng)) in used:
            pass
        used.add(name)
        return name

    sort, subject = rng.choice(list(_RELATIONS)), new_name()
    phrase, passages, path = subject, [], []
    for _ in range(hops):
        relation, *others = rng.sample(list(_RELATIONS[sort]), k=len(_RELATIONS[sort]))
        target = new_name()
        dead_end = new_name() if rng.random() < dead_end_rate else None
        if dead_end is None:
            passages.append(_fact(subject, relation, target))
        else:
            first, second = rng.sample([target, dead_end], k=2)
            passages.append(_fact(subject, relation, f"either {first} or {second}, and only one of them is real"))
            passages.append(Passage(dead_end, f"{dead_end} is not real. The name is a slip of the pen."))
            passages.append(Passage(target, f"{target} is real."))
        for number in range(distractors):
            about, asked = (subject, others.pop()) if number % 2 == 0 and others else (new_name(), relation)
            passages.append(_fact(about, asked, new_name()))
        path.append(Hop(subject, relation, target, dead_end))
        phrase, sort, subject = f"the {relation} of {phrase}", _RELATIONS[sort][relation], target

    rng.shuffle(passages)
    return Question(seed, f"What is the name of {phrase}?", [subject], path=path, passages=passages)


def unrelated(worlds: Iterator[Question], number: int) -> list[Question]:
    """The next worlds, less any in which a question's path leads through a name that another of them uses."""
    chosen: list[Question] = []
    all_titles: set[str] = set()
    all_visited: set[str] = set()
    while len(chosen) < number:
        world = next(worlds)
        titles = {passage.title for passage in world.passages}
        visited = {name for hop in world.path for name in (hop.subject, hop.target, hop.dead_end) if name}
        if visited.isdisjoint(all_titles | all_visited) and titles.isdisjoint(all_visited):
            chosen.append(world)
            all_titles |= titles
            all_visited |= visited
    return chosen


def _name(rng: random.Random) -> str:
    return "".join(rng.choices(_SYLLABLES, k=3)).title()


@cache
def _name_list(size: int) -> list[str]:
    spellings = random.Random(0).sample(list(product(_SYLLABLES, repeat=3)), size)
    return ["".join(syllables).title() for syllables in spellings]


def _fact(subject: str, relation: str, target: str) -> Passage:
    return Passage(subject, f"The {relation} of {subject} is {target}.")
