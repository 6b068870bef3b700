"""A Gymnasium environment played in turns of several actions.

Observations and actions are text. An action space of `Words` lists the actions; with any other, they are free text.
The environment may put these in `info`:

    success   its verdict so far
    rules     after a reset: a sentence to follow the task's instructions, for rules that depend on its settings
    legend    after a reset: what its symbols mean
    valid     False when it refused an action, which still uses the action up
    refusal   why it did, in a sentence that its observation holds too
    metrics   figures for the results, such as the parts of a reward; later values replace earlier ones
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import gymnasium
from pydantic import NonNegativeInt, NonPositiveFloat, PositiveInt

from ragen_tasks.envs.games.spaces import Words
from ragen_tasks.episode.base import Episode, Instance, Task
from ragen_tasks.episode.replies import parse_reply
from ragen_tasks.episode.text import as_text
from ragen_tasks.episode.transcript import StopReason, Transcript, Turn, Window
from ragen_tasks.errors import InputError
from ragen_tasks.spec import TaskSpec
from ragen_tasks.utils.seeds import rollout_seed

SEPARATOR = "||"


class GameSpec(TaskSpec):
    """The keys that all games have."""

    instructions: str
    example: str | None = None  # what the prompt shows inside <answer>; by default, the first and last actions
    think: bool = True
    history: NonNegativeInt | None = None
    max_actions_per_turn: PositiveInt
    max_actions: PositiveInt | None = None
    format_penalty: NonPositiveFloat = -0.1

    @property
    def action_budget(self) -> int:
        """The most actions that an episode can hold."""
        in_turns = self.max_turns * self.max_actions_per_turn
        return min(in_turns, self.max_actions or in_turns)


class GameEpisode(Episode):
    """Each reply lists actions. Those past the turn's limit are dropped, and unknown words are skipped."""

    tags = ("answer",)

    def __init__(self, spec: GameSpec, env: gymnasium.Env, instance: Instance, rollout: int) -> None:
        self._spec, self.env = spec, env
        self._actions_left = spec.max_actions or math.inf
        self._state, info = env.reset(seed=rollout_seed(instance["seed"], rollout), options={"instance": instance})
        #: The actions that there are, or None where they are free text.
        self.words = env.action_space if isinstance(env.action_space, Words) else None
        rules = _rules(spec, self.words, info) if spec.prompt == "full" else ""
        transcript = Transcript(
            task=spec.task,
            instance=instance["id"],
            rollout=rollout,
            prompt="\n\n".join(filter(None, [rules, self._situation(turns_played=0)])),
            history=None if spec.history is None else Window(turns=spec.history, preamble=rules),
            metrics=info.get("metrics", {}),
        )
        super().__init__(transcript, spec.max_turns)

    def close(self) -> None:
        self.env.close()

    def _play(self, reply: str) -> StopReason | None:
        answer = parse_reply(reply, self.tags).block
        words = [word.strip() for word in answer.body.split(SEPARATOR) if word.strip()] if answer else []
        words = words[: self._spec.max_actions_per_turn]
        actions = list(filter(None, map(self.words.match, words))) if self.words else words
        turn = Turn(
            reply=reply,
            kept=as_text(reply[: answer.end] if answer else reply, keep=("think", *self.tags)),
            well_formed=bool(words),
            invalid_actions=len(words) - len(actions),
            penalty=0.0 if words and len(actions) == len(words) else self._spec.format_penalty,
        )
        self.transcript.turns.append(turn)
        reason, refusals = self._act(actions, turn)

        played = len(self.transcript.turns)
        if self._spec.prompt == "short":
            turn.observation = self._situation(played)
            return reason
        news = f"You played {as_text(', '.join(turn.actions))}." if turn.actions else "Your reply held no valid action."
        over = reason is not None or played >= self.max_turns
        situation = f"The game is over.\n{as_text(self._state)}" if over else self._situation(played)
        turn.observation = " ".join([news, *map(as_text, refusals), f"Reward: {turn.reward:g}.\n\n{situation}"])
        return reason

    def _act(self, actions: list[str], turn: Turn) -> tuple[StopReason | None, list[str]]:
        """Why the episode ends, if it does; and the refusals that a later action's observation hides."""
        refusals: list[str] = []
        reason = None
        for action in actions:
            self._state, reward, terminated, truncated, info = self.env.step(action)
            self._actions_left -= 1
            if info.get("valid", True):
                turn.actions.append(action)
            else:
                turn.invalid_actions += 1
            refusals.append(info.get("refusal", ""))
            turn.reward = round(turn.reward + float(reward), 10)
            self.transcript.success = bool(info.get("success"))
            self.transcript.metrics.update(info.get("metrics", {}))
            if terminated or truncated or self._actions_left == 0:
                reason = StopReason.FINISHED if terminated else StopReason.ACTION_LIMIT
                break
        return reason, list(filter(None, refusals[:-1]))

    def _situation(self, turns_played: int) -> str:
        spec = self._spec
        if spec.prompt == "short":
            return as_text(self._state)
        allowed = int(min(spec.max_actions_per_turn, self._actions_left))
        budget = f" Actions left in the game: {self._actions_left}." if spec.max_actions else ""
        request = "Think inside <think></think>, then give" if spec.think else "Without any reasoning, give"
        return (
            f"Turn {turns_played + 1} of {spec.max_turns}.{budget}\n{as_text(self._state)}\n"
            f"{request} {_up_to(allowed)} inside <answer></answer>."
        )


def _up_to(actions: int) -> str:
    return "one action" if actions == 1 else f"up to {actions} actions"


def _rules(spec: GameSpec, actions: Words | None, info: Mapping[str, Any]) -> str:
    in_all = f" and {_up_to(spec.max_actions)} in all" if spec.max_actions else ""
    shown = dict.fromkeys((actions.words[0], actions.words[-1])) if actions else ["an action", "the next action"]
    example = spec.example or f" {SEPARATOR} ".join(list(shown)[: spec.max_actions_per_turn])
    reasoning = "<think>your reasoning</think>" if spec.think else ""
    lines = [
        spec.instructions.strip(),
        as_text(str(info.get("rules", ""))),
        f"Symbols: {as_text(str(info['legend']))}." if "legend" in info else "",
        f"Actions: {as_text(', '.join(actions.words))}." if actions else "",
        f"Turns: {spec.max_turns}, with {_up_to(spec.max_actions_per_turn)} a turn{in_all}. "
        f"A reply is cut off after {spec.max_tokens} tokens.",
        f"Reply in this form: {reasoning}<answer>{example}</answer>",
    ]
    return "\n".join(filter(None, lines))


def reply_with(actions: Iterable[str]) -> str:
    """The reply that plays these actions."""
    return f"<answer>{f' {SEPARATOR} '.join(actions)}</answer>"


S = TypeVar("S", bound=GameSpec)


class GameTask(Task[GameEpisode], Generic[S]):
    """Instances, each with a `seed`, and the environment that plays them."""

    def __init__(self, spec: S) -> None:
        self.spec = spec

    @abstractmethod
    def make_env(self) -> gymnasium.Env:
        """An environment for one episode. Its `reset` gets the instance as `options["instance"]`."""

    def plan(self, episode: GameEpisode, instance: Instance) -> list[str]:
        """What a player who knows the rules would do from here on. Nothing, if the game can no longer be won."""
        hint = " With --mistakes 1, random moves teach the form of a reply." if episode.words else ""
        raise InputError(f"{self.spec.task} has no teacher: only the built-in games have solvers.{hint}")

    def start(self, instance: Instance, rollout: int) -> GameEpisode:
        env = self.make_env()
        try:
            return GameEpisode(self.spec, env, instance, rollout)
        except BaseException:
            env.close()
            raise
