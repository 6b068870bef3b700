"""Tasks of kind `gem`: the games of GEM (`gem-llm`)."""

from collections.abc import Iterator, Sequence
from random import Random
from statistics import fmean
from typing import Literal

from ragen_tasks.baselines.estimates import estimate
from ragen_tasks.envs.adapters.library import LibraryGame, LibrarySpec, LibraryTask
from ragen_tasks.envs.adapters.native import Intro, Move, NativeEnvironment
from ragen_tasks.envs.games.environment import MOVE
from ragen_tasks.episode import Baseline, Episode, Instance, Script, rollout
from ragen_tasks.errors import InputError
from ragen_tasks.user_code.randomness import OwnRandomness
from ragen_tasks.utils.threads import run_blocking

RANDOM_PLAYS = 8  # of each instance, for a baseline

_RUN_CODE = {
    "rg": "some of reasoning-gym's scorers pass the answer to `eval`",
    "code": "it runs the model's program",
    "math": "its grader evaluates the answer with SymPy",
}


class GemSpec(LibrarySpec):
    """`env_id` is such as `game:Sudoku-v0-easy`."""

    skips_notes = True  # the last \boxed{} counts

    kind: Literal["gem"]

    @classmethod
    def refusal(cls, env_id: str) -> str | None:
        family = env_id.partition(":")[0]
        if family == "game":
            return None
        only_games = "Only GEM's games are played, with ids such as game:Sudoku-v0-easy"
        if family in _RUN_CODE:
            return f"{env_id} could run the model's text as code on this machine: {_RUN_CODE[family]}. {only_games}"
        return f"{env_id} is no game. {only_games}. For questions, extend a question task with a file of them"

    def open(self) -> "GemTask":
        return GemTask(self)


class GemGame(LibraryGame):
    """The first observation holds the rules, and `info["suffix"]` the state."""

    def reset(self, seed: int) -> Intro:
        import gem

        self.env = gem.make(self._spec.env_id, **self._spec.env)
        rules, info = self.env.reset(seed=seed)
        self.max_turns = getattr(self.env, "max_turns", None)
        return Intro(rules.strip(), state=info.get("suffix", "").strip() or None)

    def step(self, text: str) -> Move:
        from gem.utils.constants import LanguageGameReward
        from gem.utils.parsing import extract_last_boxed_answer

        feedback, reward, terminated, truncated, info = self.env.step(text)
        is_over = bool(terminated or truncated)
        # GEM has no flag for a win, and rewards do not tell: some games spread theirs, and give partial credit.
        won = is_over and feedback.startswith("Congratulations")
        return Move(
            action=extract_last_boxed_answer(text) or text,
            is_valid=reward != LanguageGameReward.format_error_reward,
            feedback=feedback.strip(),
            state="" if is_over else info.get("suffix", "").strip(),  # it would ask for another move
            reward=float(reward),
            is_over=is_over,
            info={"success": won, **info},
        )


class GemTask(LibraryTask[GemSpec]):
    """Its teacher and its baseline play the game's own random moves."""

    package, distribution = "gem", "gem-llm"
    game = GemGame

    def teacher(self, episode: Episode, instance: Instance, rng: Random, mistakes: float) -> Iterator[str]:
        if mistakes < 1:
            raise InputError(
                f"{self.spec.task} has no teacher: only the built-in games have solvers. "
                "With --mistakes 1, random moves teach the form of a reply."
            )
        return self._random_replies(episode, rng)

    def baselines(self, instances: Sequence[Instance]) -> list[Baseline]:
        rng = Random(0)

        def wins(instance: Instance, number: int) -> bool:
            episode = self.episode(instance, number)
            transcript = run_blocking(rollout(episode, Script(self._random_replies(episode, rng))))
            if transcript.failure:
                raise InputError(f"{transcript.name}: {transcript.failure}")
            return transcript.success

        rates = [fmean(wins(instance, number) for number in range(RANDOM_PLAYS)) for instance in instances]
        return [estimate("random", rates, f"GEM's random moves, {RANDOM_PLAYS} plays an instance")]

    def _random_replies(self, episode: Episode, rng: Random) -> Iterator[str]:
        environment, randomness = episode.environment, OwnRandomness(rng.getrandbits(31))
        assert isinstance(environment, NativeEnvironment)
        while True:
            with randomness.in_use():
                move = environment.env.env.sample_random_action()
            yield episode.format.write(MOVE, move)
