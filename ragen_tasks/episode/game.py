"""A Gymnasium environment played in turns of several actions."""

import math
from typing import Any

import gymnasium
from pydantic import Field, NonPositiveFloat, PositiveInt

from ragen_tasks.envs.instances import shipped_instances
from ragen_tasks.envs.spaces import Words
from ragen_tasks.episode.base import Episode, Instance, Split, Task
from ragen_tasks.episode.replies import parse_reply
from ragen_tasks.episode.text import as_text
from ragen_tasks.episode.transcript import StopReason, Transcript, Turn
from ragen_tasks.errors import InputError
from ragen_tasks.seeds import derive_seed
from ragen_tasks.spec import TaskSpec

SEPARATOR = "||"


class GameSpec(TaskSpec):
    """A task of kind `game`."""

    env_id: str
    env: dict[str, Any] = Field(default_factory=dict)
    instances: str
    instructions: str
    actions: list[str] = Field(min_length=1)
    max_actions_per_turn: PositiveInt
    max_actions: PositiveInt | None = None
    format_penalty: NonPositiveFloat = -0.1

    def open(self) -> "GameTask":
        return GameTask(self)


class GameEpisode(Episode):
    """Each reply lists actions. Those past the turn's limit are dropped, and unknown words are skipped."""

    tags = ("answer",)

    def __init__(self, spec: GameSpec, env: gymnasium.Env, instance: Instance, rollout: int) -> None:
        self._spec, self._env, self._words = spec, env, Words(spec.actions)
        self._actions_left = spec.max_actions or math.inf
        # Rollout 0 has the reference's random draws; the others are independent of it.
        seed = derive_seed(instance["seed"], rollout) if rollout else instance["seed"]
        self._state, info = env.reset(seed=seed, options={"instance": instance})
        prompt = f"{_rules(spec, info.get('legend'))}\n\n{self._situation(turns_played=0)}"
        transcript = Transcript(task=spec.task, instance=instance["id"], rollout=rollout, prompt=prompt)
        super().__init__(transcript, spec.max_turns)

    def stop(self, reason: StopReason) -> None:
        super().stop(reason)
        self._env.close()

    def _play(self, reply: str) -> StopReason | None:
        answer = parse_reply(reply, self.tags).block
        words = [word for word in answer.body.split(SEPARATOR) if word.strip()] if answer else []
        actions = [self._words.match(word) for word in words[: self._spec.max_actions_per_turn]]
        well_formed = bool(actions) and all(actions)
        turn = Turn(
            reply=reply,
            kept=as_text(reply[: answer.end] if answer else reply, keep=("think", *self.tags)),
            well_formed=well_formed,
            penalty=0.0 if well_formed else self._spec.format_penalty,
        )
        self.transcript.turns.append(turn)
        reason = self._act([action for action in actions if action], turn)

        played = len(self.transcript.turns)
        news = f"You played {', '.join(turn.actions)}." if turn.actions else "Your reply held no valid action."
        over = reason is not None or played >= self.max_turns
        situation = f"The game is over.\n{as_text(self._state)}" if over else self._situation(played)
        turn.observation = f"{news} Reward: {turn.reward:g}.\n\n{situation}"
        return reason

    def _act(self, actions: list[str], turn: Turn) -> StopReason | None:
        for action in actions:
            self._state, reward, terminated, truncated, info = self._env.step(action)
            self._actions_left -= 1
            turn.actions.append(action)
            turn.reward = round(turn.reward + float(reward), 10)
            if terminated:
                self.transcript.success = bool(info.get("success"))
                return StopReason.FINISHED
            if truncated or self._actions_left == 0:
                return StopReason.ACTION_LIMIT
        return None

    def _situation(self, turns_played: int) -> str:
        allowed = int(min(self._spec.max_actions_per_turn, self._actions_left))
        budget = f" Actions left in the game: {self._actions_left}." if self._spec.max_actions else ""
        return (
            f"Turn {turns_played + 1} of {self._spec.max_turns}.{budget}\n{as_text(self._state)}\n"
            f"Think inside <think></think>, then give {_up_to(allowed)} inside <answer></answer>."
        )


def _up_to(actions: int) -> str:
    return "one action" if actions == 1 else f"up to {actions} actions"


def _rules(spec: GameSpec, legend: str | None) -> str:
    in_all = f" and {_up_to(spec.max_actions)} in all" if spec.max_actions else ""
    example = f" {SEPARATOR} ".join(spec.actions[:: max(len(spec.actions) - 1, 1)][: spec.max_actions_per_turn])
    lines = [
        spec.instructions.strip(),
        f"Symbols: {legend}." if legend else "",
        f"Actions: {', '.join(spec.actions)}.",
        f"Turns: {spec.max_turns}, with {_up_to(spec.max_actions_per_turn)} a turn{in_all}. "
        f"A reply is cut off after {spec.max_tokens} tokens.",
        f"Reply in this form: <think>your reasoning</think><answer>{example}</answer>",
    ]
    return "\n".join(filter(None, lines))


class GameTask(Task[GameEpisode]):
    """One of the shipped sets of instances, in its environment."""

    def __init__(self, spec: GameSpec) -> None:
        self.spec = spec
        with self._make_env() as env:
            if unknown := [action for action in spec.actions if action not in env.action_space]:
                raise InputError(f"{spec.task}: actions: {spec.env_id} takes {env.action_space}, not {unknown}.")

    def instances(self, split: Split) -> list[Instance]:
        if split == "train":
            raise InputError(f"{self.spec.task} has validation instances only, so it cannot be trained on.")
        return [{"id": str(row["seed"]), **row} for row in shipped_instances(self.spec.instances)]

    def start(self, instance: Instance, rollout: int) -> GameEpisode:
        return GameEpisode(self.spec, self._make_env(), instance, rollout)

    def _make_env(self) -> gymnasium.Env:
        try:
            return gymnasium.make(self.spec.env_id, **self.spec.env)
        except (gymnasium.error.Error, TypeError) as error:
            raise InputError(f"{self.spec.task}: check `env_id` and the keys under `env`. {error}") from error
