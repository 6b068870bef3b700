"""The tasks of games that Gymnasium environments play: their teacher, floors, ceilings and baselines."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from random import Random
from statistics import fmean
from typing import Any, TypeVar

import gymnasium
from tqdm import tqdm

from ragen_tasks.baselines.estimates import Sampler
from ragen_tasks.baselines.table import Table, at_random, best_blind, greedy_plan, optimal
from ragen_tasks.envs.games.environment import MOVE
from ragen_tasks.envs.games.gym import GameSpec, GymEnvironment
from ragen_tasks.episode import Baseline, Bounds, Episode, Format, Instance, Task, Tool
from ragen_tasks.episode.editor import as_note
from ragen_tasks.episode.memory import BACKTRACK, BRANCH, RETURN, SUMMARY, has_open_branch
from ragen_tasks.episode.parts import format_class
from ragen_tasks.errors import InputError

S = TypeVar("S", bound=GameSpec)

#: The reference numbers its validation instances, and its training instances, from these.
FIRST_VALIDATION_SEED, FIRST_TRAIN_SEED = 123, 10_000
VALIDATION_SIZE = 256
#: How often a teacher that has a turn to spare sums up.
SUMMARY_RATE = 0.5
MAX_STATES = 100_000  # of one instance
MAX_JOINT_STATES = 5_000_000  # of all instances together


class GameTask(Task[S]):
    """Instances, each with a `seed`, and the Gymnasium environment that plays them."""

    @abstractmethod
    def make_env(self) -> gymnasium.Env:
        """A game for one episode. Its `reset` gets the instance as `options["instance"]`."""

    def plan(self, game: GymEnvironment, instance: Instance) -> list[str]:
        """What a player who knows the rules would do from here on. Nothing, if the game can no longer be won."""
        hint = " With --mistakes 1, random moves teach the form of a reply." if game.words else ""
        raise InputError(f"{self.spec.task} has no teacher: only the built-in games have solvers.{hint}")

    def new_environment(self, instance: Instance, rollout: int) -> GymEnvironment:
        return GymEnvironment(self.spec, self.make_env, instance, rollout)

    def new_format(self, tools: Sequence[Tool]) -> Format:
        return format_class(self.spec)(tools, self.spec.think, escape_every_tag=self.spec.is_built_in)

    def teacher(self, episode: Episode, instance: Instance, rng: Random, mistakes: float) -> Iterator[str]:
        """Play the solver's moves, or random ones with the probability `mistakes`.

        Under the stack, a spare turn goes to a backtrack after moves that changed nothing, and sometimes to a summary.
        With more to spare, it spreads its moves over several turns, so that there is something to sum up. Under
        `fold`, it does that within a branch.
        """
        game, turns, write = episode.environment, episode.transcript.turns, episode.format.write
        assert isinstance(game, GymEnvironment)
        if mistakes and not game.words:
            raise InputError(f"{self.spec.task} lists no actions to draw mistakes from. Leave --mistakes out.")
        per_turn = episode.format.tools[MOVE].max_calls
        while True:
            played = ", ".join(action for turn in turns if turn.calls for action in turn.actions)
            notes = f"I have played {played or 'nothing'}.\n" if episode.memory.needs_notes else ""
            notes = episode.format.write_notes(notes)
            if episode.asked:
                yield as_note(episode.asked, f"I have played {played or 'nothing'}.")
                continue
            if game.words and rng.random() < mistakes:
                yield notes + write(MOVE, *rng.choices(game.words.words, k=rng.randint(1, per_turn)))
                continue
            moves = self.plan(game, instance)
            if not moves:
                return
            spare_turns = episode.max_turns - len(turns) - math.ceil(len(moves) / per_turn)
            has_stack, in_branch = SUMMARY in episode.format.tools, has_open_branch(episode.transcript)
            may_pop = (has_stack or in_branch) and spare_turns > 0 and turns and turns[-1].calls
            if may_pop and has_stack and not any(call.had_effect for call in turns[-1].calls):
                yield write(BACKTRACK, "that changed nothing")
            elif may_pop and rng.random() < SUMMARY_RATE:
                yield write(SUMMARY if has_stack else RETURN, f"I have played {played}.")
            elif BRANCH in episode.format.tools and not in_branch and spare_turns > 2 and len(moves) > 1:
                yield write(BRANCH, "Play the next moves.")
            elif (has_stack or in_branch) and spare_turns > 1:
                yield write(MOVE, *moves[: rng.randint(1, min(per_turn, len(moves)))])
            else:
                yield notes + write(MOVE, *moves[:per_turn])


class TabularTask(GameTask[S]):
    """A game that is solved exactly while its instances are small, and sampled beyond that."""

    actions: Sequence[str]

    @abstractmethod
    def table(self, env: Any) -> Table | None:
        """The moves from where the game stands, for `actions` in order. None if it has over `MAX_STATES` states."""

    def plan(self, game: GymEnvironment, instance: Instance) -> list[str]:
        table = self.table(game.env)
        if table is None:
            raise InputError(f"{self.spec.task}: instance {instance['id']!r} is too large for the teacher to solve.")
        return [self.actions[action] for action in greedy_plan(table, self.spec.action_budget - game.actions_played)]

    def bounds(self, instances: Sequence[Instance]) -> list[Bounds]:
        tables = self._tables(instances)
        if tables is None:
            sampler = Sampler(self.make_env, self.actions, self.spec.action_budget)
            return [Bounds(floor=sampler.at_random(instance, plays=4)) for instance in instances]
        return [self._bounds(table) for table in tables]

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        tables = self._tables(instances)
        if tables is None:
            too_large = Baseline("optimal", {}, f"not computed: over {MAX_STATES:,} states in an instance, or too many")
            return [*Sampler(self.make_env, self.actions, self.spec.action_budget).baselines(instances), too_large]
        floors, ceilings = zip(*map(self._bounds, tables), strict=True)
        plan, chance = best_blind(tables, self.spec.action_budget)
        moves = " ".join(self.actions[action] for action in plan)
        return [
            Baseline("random", {"success_rate": fmean(floors)}, "exact"),
            Baseline("best blind", {"success_rate": chance}, f"exact for this plan, from beam search: {moves}"),
            Baseline("optimal", {}, "not computed: a turn has too many plans")
            if None in ceilings
            else Baseline("optimal", {"success_rate": fmean(ceilings)}, "exact"),
        ]

    def _tables(self, instances: Sequence[Instance]) -> list[Table] | None:
        env, tables, states = self.make_env(), [], 0
        for instance in tqdm(instances, f"{self.spec.task}: solving", delay=5, leave=False):
            env.reset(seed=0, options={"instance": instance})
            table = self.table(env)
            if table is None or (states := states + len(table.moves)) > MAX_JOINT_STATES:
                return None
            tables.append(table)
        return tables

    def _bounds(self, table: Table) -> Bounds:
        spec = self.spec
        ceiling = optimal(table, spec.max_turns, spec.max_actions_per_turn, spec.action_budget)
        return Bounds(at_random(table, spec.action_budget), ceiling)
