"""Scripted players that read nothing but the prompt, and use none of the product's code."""

import re
from collections import deque
from functools import cache

from ragen_tasks.episode import Reply, Script
from ragen_tasks.episode.encoding import Prompt
from ragen_tasks.utils.threads import gather, run_blocking


def reply_with(actions):
    return f"<answer>{' || '.join(actions)}</answer>"


def sokoban_solver(body):
    rows = tuple(line for line in body["messages"][-1]["content"].splitlines() if re.fullmatch("[#_OX√PS]+", line))
    return f"<think>Breadth first.</think><answer>{' || '.join(shortest_plan(rows))}</answer>"


@cache
def shortest_plan(rows):
    cells = {complex(x, y): symbol for y, row in enumerate(rows) for x, symbol in enumerate(row)}
    [player], boxes, targets, walls = (
        frozenset(cell for cell in cells if cells[cell] in symbols) for symbols in ("PS", "X√", "O√S", "#")
    )
    queue, seen = deque([(player, boxes, ())]), set()
    while True:
        player, boxes, plan = queue.popleft()
        if boxes == targets:
            return plan
        for name, step in {"Up": -1j, "Down": 1j, "Left": -1, "Right": 1}.items():
            moved = frozenset(box + step if box == player + step else box for box in boxes)
            state = (player + step, moved)
            if not walls & {player + step, *moved} and len(moved) == len(boxes) and state not in seen:
                seen.add(state)
                queue.append((*state, (*plan, name)))


def world_solver(body):
    """Follows a made-up world's relations, and backtracks from each name that turns out to be false."""
    messages = body["messages"]
    *relations, subject = re.search(r"What is the name of (.*)\?", messages[0]["content"])[1].split(" of ")
    seen = "\n".join(message["content"] for message in messages[1:])
    for relation in reversed(relations):
        fact = re.search(rf"(?i){relation} of {subject} is (?:either (\w+) or )?(\w+)", seen)
        if fact is None:
            return f"<search>{relation} of {subject}</search>"
        doubtful, subject = fact.groups()
        if doubtful and f"{doubtful} is not real" in messages[-1]["content"]:
            return f"<backtrack>{doubtful} is false</backtrack>"
        if doubtful and f"{doubtful} is real" in seen:
            subject = doubtful
        elif doubtful and f"{doubtful} is false" not in seen:
            return f"<search>{doubtful}</search>"
    return f"<conclusion>{subject}</conclusion>"


def bisection(body):
    """The next guess at a number, from the range in the prompt and the hints of higher and lower."""
    first, *rest = (message["content"] for message in body["messages"])
    low, high = map(int, re.search(r"between (\d+) and (\d+)", first).groups())
    for hint in rest[1::2]:
        guess = (low + high) // 2
        low, high = (guess + 1, high) if "higher" in hint else (low, guess - 1)
    return (low + high) // 2


def step_together(episodes, replies):
    """One turn of each at once, as a run takes them, so that their searches are one batch."""
    run_blocking(
        gather(episode.take_turn(Reply(reply), Script(())) for episode, reply in zip(episodes, replies, strict=True))
    )


def by_words(messages, tools=()):
    """Encodes a context with a token for each word and each run of symbols, and four more for each message."""
    pieces = [piece for own in messages for piece in [*"||||", *re.findall(r"\w+|[^\w\s]+", own["content"])]]
    return Prompt(messages, ids=[len(piece) for piece in pieces], tools=tools)
