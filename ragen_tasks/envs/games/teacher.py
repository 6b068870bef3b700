"""A scripted player for any game that has a solver."""

import math
from collections.abc import Callable, Iterator
from random import Random

from ragen_tasks.envs.games.environment import MOVE, GameEnvironment
from ragen_tasks.episode import Episode, Turn
from ragen_tasks.episode.memory import BACKTRACK, SUMMARY
from ragen_tasks.errors import InputError

#: How often a teacher that has a turn to spare sums up.
SUMMARY_RATE = 0.5


def teach_game(
    episode: Episode, plan: Callable[[GameEnvironment], list[str]], rng: Random, mistakes: float
) -> Iterator[str]:
    """Play the solver's moves, or random ones with the probability `mistakes`.

    Under the stack, a turn to spare goes to a backtrack after moves that changed nothing, and sometimes to a summary.
    With more to spare, it spreads its moves over several turns, so that there is something to sum up.
    """
    game, turns, write = episode.environment, episode.transcript.turns, episode.format.write
    assert isinstance(game, GameEnvironment)
    if mistakes and not game.words:
        raise InputError(f"{episode.transcript.task} lists no actions to draw mistakes from. Leave --mistakes out.")
    per_turn = episode.format.tools[MOVE].max_calls
    while True:
        played = ", ".join(action for turn in turns if turn.calls for action in turn.actions)
        notes = f"I have played {played or 'nothing'}.\n" if episode.memory.needs_notes else ""
        notes = episode.format.write_notes(notes)
        if game.words and rng.random() < mistakes:
            yield notes + write(MOVE, *rng.choices(game.words.words, k=rng.randint(1, per_turn)))
            continue
        moves = plan(game)
        if not moves:
            return
        spare_turns = episode.max_turns - len(turns) - math.ceil(len(moves) / per_turn)
        has_stack = SUMMARY in episode.format.tools
        may_pop = has_stack and spare_turns > 0 and turns and turns[-1].calls
        if may_pop and _changed_nothing(turns[-1]):
            yield write(BACKTRACK, "that changed nothing")
        elif may_pop and rng.random() < SUMMARY_RATE:
            yield write(SUMMARY, f"I have played {played}.")
        elif has_stack and spare_turns > 1:
            yield write(MOVE, *moves[: rng.randint(1, min(per_turn, len(moves)))])
        else:
            yield notes + write(MOVE, *moves[:per_turn])


def _changed_nothing(turn: Turn) -> bool:
    return not any(call.had_effect for call in turn.calls)
