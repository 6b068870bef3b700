"""Floors, ceilings and baselines for games whose rules we know."""

from abc import abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tqdm import tqdm

from ragen_tasks.baselines.estimates import Sampler
from ragen_tasks.baselines.open_loop import best_blind
from ragen_tasks.baselines.table import Table, at_random, greedy_plan, optimal
from ragen_tasks.envs.games.environment import GameEnvironment
from ragen_tasks.envs.games.task import GameTask, S
from ragen_tasks.episode import Baseline, Bounds, Instance
from ragen_tasks.errors import InputError

MAX_STATES = 100_000  # of one instance
MAX_JOINT_STATES = 5_000_000  # of all instances together


class TabularTask(GameTask[S]):
    """A game that is solved exactly while its instances are small, and sampled beyond that."""

    actions: Sequence[str]

    @abstractmethod
    def table(self, instance: Instance) -> Table | None:
        """The instance's moves, for `actions` in order. None if it has more than `MAX_STATES` states."""

    def as_it_stands(self, instance: Instance, env: Any) -> Instance:
        """An instance that starts where this environment is now."""
        return instance

    def plan(self, game: GameEnvironment, instance: Instance) -> list[str]:
        table = self.table(self.as_it_stands(instance, game.env))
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
            sampler = Sampler(self.make_env, self.actions, self.spec.action_budget)
            too_large = Baseline("optimal", {}, f"not computed: over {MAX_STATES:,} states in an instance, or too many")
            return [sampler.random_baseline(instances), sampler.blind_baseline(instances), too_large]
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
        tables, states = [], 0
        for instance in tqdm(instances, f"{self.spec.task}: solving", delay=5, leave=False):
            table = self.table(instance)
            if table is None or (states := states + len(table.moves)) > MAX_JOINT_STATES:
                return None
            tables.append(table)
        return tables

    def _bounds(self, table: Table) -> Bounds:
        spec = self.spec
        ceiling = optimal(table, spec.max_turns, spec.max_actions_per_turn, spec.action_budget)
        return Bounds(at_random(table, spec.action_budget), ceiling)
