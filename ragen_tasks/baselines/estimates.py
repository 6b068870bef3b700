"""Estimates from playing, for games that fit in no table."""

import itertools
import random
from collections.abc import Callable, Sequence
from statistics import fmean, stdev

import gymnasium

from ragen_tasks.episode import Baseline, Instance
from ragen_tasks.user_code.randomness import OwnRandomness, seed_globally
from ragen_tasks.utils.seeds import derive_seed, rollout_seed

PLAYS = 32  # for each instance
TRIALS, MAX_CLIMBS = 256, 100  # plays that weigh one blind plan, and plans tried
MAX_STEPS = 400_000  # of the environment, in all the climbs
MAX_PLANS = 1024


class Sampler:
    """Plays lists of actions straight on a game, with no prompts. A play has at most `budget` of the `actions`."""

    def __init__(self, make_env: Callable[[], gymnasium.Env], actions: Sequence[str], budget: int) -> None:
        self._make_env, self._actions, self._budget = make_env, actions, budget

    def _wins(self, plays: Sequence[tuple[Instance, int, Sequence[str]]]) -> list[bool]:
        """The verdict on each (instance, rollout, plan). The global generators are seeded as in that episode."""
        verdicts = []
        with OwnRandomness(0, is_global=True).in_use(), self._make_env() as env:
            for instance, rollout, plan in plays:
                seed_globally(instance["seed"])
                env.reset(seed=(seed := rollout_seed(instance["seed"], rollout)), options={"instance": instance})
                if rollout:
                    seed_globally(seed)
                for action in plan:
                    _, _, terminated, truncated, info = env.step(action)
                    if terminated or truncated:
                        break
                verdicts.append(bool(info.get("success")))
        return verdicts

    def at_random(self, instance: Instance, plays: int = PLAYS) -> float:
        rng = random.Random(derive_seed("floor", instance["id"]))
        return fmean(self._wins([(instance, n, rng.choices(self._actions, k=self._budget)) for n in range(plays)]))

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        """Random play, and the best open-loop policy."""
        rates = [self.at_random(instance) for instance in instances]
        return [estimate("random", rates, f"{PLAYS} plays an instance"), self._open_loop_baseline(instances)]

    def _open_loop_baseline(self, instances: Sequence[Instance]) -> Baseline:
        """Climb from plan to plan on some rollouts, and score the last on others, so that it gains nothing by luck."""
        rng, budget = random.Random(0), self._budget
        trials = [(instance, PLAYS + n) for instance in instances for n in range(max(TRIALS // len(instances), 1))]

        def worth(plan: list[str]) -> int:
            return sum(self._wins([(instance, rollout, plan) for instance, rollout in trials]))

        most, plan = max((worth([action] * budget), [action] * budget) for action in self._actions[:MAX_CLIMBS])
        for attempt in range(min(MAX_CLIMBS, MAX_STEPS // (len(trials) * budget))):
            candidate, at = rng.choices(self._actions, k=budget), rng.randrange(budget)
            if attempt % 4:  # mostly, keep all but a stretch of the best so far
                candidate = [*plan[:at], *candidate[: rng.randint(1, 3)], *plan[at + rng.randint(0, 3) :], *candidate]
            if (wins := worth(candidate[:budget])) >= most:
                plan, most = candidate[:budget], wins
        rates = [fmean(self._wins([(instance, n, plan) for n in range(PLAYS)])) for instance in instances]
        return estimate("best blind", rates, f"by hill climbing, {PLAYS} plays an instance: {' '.join(plan)}")

    def hindsight_baseline(self, instances: Sequence[Instance]) -> Baseline:
        """No player beats one who may try every plan on the same draws. Where play has no chance, that is exact."""
        if self._budget > 64 or len(self._actions) ** self._budget > MAX_PLANS:
            return Baseline("optimal", {}, f"not computed: there are over {MAX_PLANS} plans to try")
        plans = list(itertools.product(self._actions, repeat=self._budget))
        rates = [float(any(self._wins([(instance, 0, plan) for plan in plans]))) for instance in instances]
        return estimate("optimal", rates, "an upper bound: the best of all plans in hindsight, on one play")


def estimate(name: str, rates: Sequence[float], method: str) -> Baseline:
    """A baseline from the success rate on each instance."""
    error = {"success_rate_stderr": stdev(rates) / len(rates) ** 0.5} if len(rates) > 1 else {}
    return Baseline(name, {"success_rate": fmean(rates), **error}, method)
