import hashlib
import itertools
import json
import os
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from ragen_tasks.envs.games.grids import shipped_instances, shipped_sets
from ragen_tasks.envs.games.sokoban.board import Board, Room
from ragen_tasks.envs.games.sokoban.generator import BoardGenerator
from ragen_tasks.errors import InputError
from ragen_tasks.spec import load_spec
from support.policies import shortest_plan

shape = BoardGenerator.form


def all_turns_and_mirrors(rows):
    grid = np.array([list(row) for row in rows])
    return {np.rot90(side, turns).tobytes() for side in (grid, grid.T) for turns in range(4)}


def optimal_moves(rows):
    return len(shortest_plan(tuple(row.translate(str.maketrans(" .$*@+", "_OX√PS")) for row in rows)))


@pytest.mark.parametrize(("game", "key"), [("sokoban", "board"), ("frozenlake", "map")])
def test_training_instances_are_distinct_and_never_like_a_validation_one(game, key):
    rows = [row for name in shipped_sets(game) for row in shipped_instances(name)]
    validation = set.union(*(all_turns_and_mirrors(row[key]) for row in rows))
    training = load_spec(f"ragen_{game}").open().instances("train")
    assert len({tuple(instance[key]) for instance in training}) == len(training) == 4096
    assert not any(all_turns_and_mirrors(instance[key]) & validation for instance in training)


@pytest.mark.parametrize(("game", "key"), [("sokoban", "board"), ("frozenlake", "map")])
def test_training_keeps_clear_of_a_generated_validation_set(game, key):
    task = load_spec(f"ragen_{game}", {"instances": "generated", "train_size": 1000}).open()
    validation = set.union(*(all_turns_and_mirrors(instance[key]) for instance in task.instances("validation")))
    assert not any(all_turns_and_mirrors(instance[key]) & validation for instance in task.instances("train"))


def test_a_shifted_board_has_the_same_shape():
    corridor = shape(["#####", "#@$.#", "#####"])
    assert shape(["####", "####", "#.##", "#$##", "#@##", "####"]) == corridor != shape(["######", "#@$. #", "######"])


def test_instances_are_the_same_in_every_process():
    code = (
        "from ragen_tasks.spec import load_spec; import json\n"
        "names = 'ragen_bandit', 'ragen_frozenlake', 'ragen_sokoban', 'ragen_sokoban_larger'\n"
        "print(json.dumps([load_spec(name, {'train_size': 50}).open().instances('train') for name in names]))"
    )
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    }
    [output] = outputs
    assert len(json.loads(output)[3]) == 50
    # And on every Python: users' runs depend on it.
    assert hashlib.sha256(output).hexdigest()[:12] == "d1c9e0f587ad"


@pytest.mark.parametrize("settings", [{}, {"size": 7, "boxes": 2, "min_moves": 7, "max_moves": 9}])
def test_boards_have_the_lengths_asked_for(settings):
    generator = BoardGenerator(**settings)
    boards = generator.instances(0)
    lengths = {optimal_moves(next(boards)["board"]) for _ in range(200 if not settings else 30)}
    assert lengths == set(range(generator.min_moves, generator.max_moves + 1))


def test_training_maps_can_be_crossed():
    task = load_spec("ragen_frozenlake_noslip", {"train_size": 200}).open()
    assert {pair.ceiling for pair in task.bounds(task.instances("train"))} == {1}


def hard_boards():
    """How data/sokoban_hard.jsonl was made. Every four in a row hold one board of each grade, in a shuffled order."""
    rng, seeds, taken = random.Random(0), itertools.count(), set()
    for _ in range(64):
        for least, most in rng.sample([(18, 22), (23, 27), (28, 32), (33, 45)], 4):
            generator = BoardGenerator(size=8, boxes=2, min_moves=least, max_moves=most)
            boards = ((seed, generator.generate(seed)) for seed in seeds)
            seed, rows = next((seed, rows) for seed, rows in boards if rows and generator.form(rows) not in taken)
            taken.add(generator.form(rows))
            board = Board.from_xsb(rows)
            room = Room(board.floor, board.targets)
            moves = next(n for n, layer in enumerate(room.layers(), start=1) if room.position(board) in layer)
            yield {"seed": seed, "board": rows, "optimal_moves": moves, "grade": f"{least}_to_{most}_moves"}


def test_the_hard_set_is_the_generators_and_is_graded():
    rows = shipped_instances("sokoban_hard")
    assert list(rows) == list(hard_boards())
    assert len({min(all_turns_and_mirrors(row["board"])) for row in rows}) == 256
    assert set(Counter(row["grade"] for row in rows).values()) == {64}
    for row in rows:
        least, _, most, _ = row["grade"].split("_")
        assert int(least) <= row["optimal_moves"] <= int(most)
    assert all(optimal_moves(row["board"]) == row["optimal_moves"] for row in rows[:12])


def test_a_generator_that_runs_dry_says_so():
    with pytest.raises(InputError, match=r"Raise generator\.size"):
        load_spec("ragen_frozenlake", {"generator": {"size": 2}}).open().instances("train")
