"""The leaderboard's scripted players, behind a chat API on loopback. In a checkout with the `dev` extra:

    PYTHONPATH=tests python leaderboard/baselines.py

It prints the address that stands as YOUR_BASE_URL in their entries' commands. A request's `model` picks the player.
Each reads nothing but its messages, and chance comes from the request's seed.
"""

import re
import threading
from functools import cache

import numpy as np

from ragen_tasks.spec import load_spec
from support.chat_server import serve
from support.evaluation import random_player
from support.policies import sokoban_solver, world_solver

MOVES = {"Left": (0, -1), "Down": (1, 0), "Right": (0, 1), "Up": (-1, 0)}  # a slip goes to a neighbour in this order
LONGEST_PLAN = 5


def solver(body):
    """Searches Sokoban, plans FrozenLake, follows a made-up world's relations, and knows Bandit's better arm."""
    rules = body["messages"][0]["content"]
    if "Sokoban" in rules:
        return sokoban_solver(body)
    if "frozen lake" in rules:
        return _lake_planner(body["messages"][-1]["content"])
    return "<answer>Dragon</answer>" if "Dragon" in rules else world_solver(body)


def _lake_planner(situation):
    rows = tuple(line for line in situation.splitlines() if re.fullmatch("[P_OG]+", line))
    turn, turns = map(int, re.search(r"Turn (\d+) of (\d+)", situation).groups())
    left = re.search(r"Actions left in the game: (\d+)", situation)
    turns_left, lake = turns - turn + 1, _lake(tuple(row.replace("P", "_") for row in rows))
    chances, plans = lake.best(turns_left, min(int(left[1]) if left else 99, turns_left * LONGEST_PLAN))
    here = "".join(rows).index("P")
    return f"<think>My chance is {chances[here]:.0%}.</think><answer>{' || '.join(plans[here])}</answer>"


class Lake:
    """The best plan of up to LONGEST_PLAN moves from each cell, by dynamic programming over turns."""

    def __init__(self, rows):
        marks, side = "".join(rows), len(rows)
        self.won = np.array([mark == "G" for mark in marks], dtype=float)
        straight = np.zeros((len(MOVES), len(marks), len(marks)))
        for move, (down, right) in enumerate(MOVES.values()):
            for cell, mark in enumerate(marks):
                row, column = np.clip([cell // side + down, cell % side + right], 0, side - 1)
                straight[move, cell, row * side + column if mark == "_" else cell] = 1
        self.steps = (straight + np.roll(straight, 1, axis=0) + np.roll(straight, -1, axis=0)) / 3
        self.best = cache(self._best)

    def _best(self, turns, actions):
        if not turns or not actions:
            return self.won, None
        chances, plans = np.full(len(self.won), -1.0), [None] * len(self.won)
        for length in range(1, min(LONGEST_PLAN, actions) + 1):
            values = self.best(turns - 1, min(actions - length, (turns - 1) * LONGEST_PLAN))[0][:, None]
            for _ in range(length):  # [cell, plan], with each plan's first move as its slowest digit
                values = np.concatenate(self.steps @ values, axis=1)
            for cell in np.flatnonzero(values.max(axis=1) > chances + 1e-12):
                digits = np.unravel_index(values[cell].round(12).argmax(), [len(MOVES)] * length)
                chances[cell], plans[cell] = values[cell].max(), [list(MOVES)[digit] for digit in digits]
        return chances, plans


_lake = cache(Lake)


def blind(body):
    """Plays the fixed list of actions that `ragen-tasks baselines` found, and never looks at the board."""
    rules, situation = body["messages"][0]["content"], body["messages"][-1]["content"]
    per_turn = int(re.search(r"with up to (\d+) actions a turn", rules)[1])
    played = (int(re.search(r"Turn (\d+) of", situation)[1]) - 1) * per_turn
    plan = _blind_plan(f"ragen_{'sokoban' if 'Sokoban' in rules else 'frozenlake'}{'_paper' * (per_turn == 5)}")
    return f"<answer>{' || '.join(plan[played : played + per_turn])}</answer>"


@cache
def _blind_plan(name):
    task = load_spec(name).open()
    methods = {baseline.name: baseline.method for baseline in task.baselines(task.instances("validation"))}
    return methods["best blind"].rpartition(": ")[2].split()


PLAYERS = {"random": random_player, "blind": blind, "solver": solver}

if __name__ == "__main__":
    with serve(lambda body: PLAYERS[body["model"]](body)) as server:
        print(server.url, flush=True)
        threading.Event().wait()
