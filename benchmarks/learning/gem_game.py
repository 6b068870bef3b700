"""RL on an adapter's game: GEM's GuessTheNumber, with seven numbers and three guesses.

The warm start imitates a player who picks at random among the numbers that the hints leave. Only bisection wins every
game, and RL has to find it from GEM's own rewards.
"""

import random
from typing import Any
from unittest.mock import patch

from stages import Result, Score, Train, Warmup

TASK = "gem_guess"
# An epoch is one batch, so verl's default of 30 epochs ends the run after 30 steps.
GRPO = (
    "+ext=starpo algorithm.adv_estimator=grpo ext.rejection.rule=none trainer.total_training_steps=36 "
    "trainer.save_freq=12 data.train_batch_size=7 actor_rollout_ref.rollout.n=16 "
    "actor_rollout_ref.actor.ppo_mini_batch_size=7 actor_rollout_ref.actor.optim.lr=1.5e-3 "
    "actor_rollout_ref.actor.entropy_coeff=0"
)


class HintedWarmup(Warmup):
    """GEM's random moves, which `--mistakes 1` imitates, keep to the hints while it runs."""

    def run(self) -> Result:
        rng = random.Random(0)

        def guess(game: Any) -> str:
            low = max((past + 1 for past in game.previous_guesses if past < game.game_number), default=game.min_number)
            high = min((past - 1 for past in game.previous_guesses if past > game.game_number), default=game.max_number)
            return f"\\boxed{{{rng.randint(low, high)}}}"

        with patch("gem.envs.game_env.guess_the_number.GuessTheNumberEnv.sample_random_action", guess):
            return super().run()


START = HintedWarmup(
    "gem/start", TASK, "--mistakes 1 --episodes 1024 --steps 240 --batch-size 16 --width 64 --layers 2"
)
RL = Train("gem/rl-0", TASK, START, f"{GRPO} data.seed=0 actor_rollout_ref.rollout.seed=0")
BEFORE, AFTER = Score("gem/before", TASK, START), Score("gem/after-0", TASK, RL)

STAGES = [START, BEFORE, RL, AFTER]
