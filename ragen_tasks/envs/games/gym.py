"""A Gymnasium environment played in turns of several actions.

Observations and actions are text. An action space of `Words` lists the actions; with any other, they are free text.
The environment may put these in `info`:

    success    its verdict so far
    rules      after a reset: a sentence to follow the task's instructions, for rules that depend on its settings
    legend     after a reset: what its symbols mean
    valid      False when it refused an action, which still uses the action up
    effective  False when an action changed nothing
    refusal    why it refused, in a sentence that its observation holds too
    metrics    figures for the results, such as the parts of a reward; later values replace earlier ones
    checks     a list of `Check`, which says in reports what was wanted and what was met; the latest list counts
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from pydantic import NonPositiveFloat, PositiveInt, model_validator

from ragen_tasks.envs.games.environment import MOVE, GameEnvironment
from ragen_tasks.envs.games.words import Words
from ragen_tasks.episode import Opening, State, StepResult, StopReason, Tool, ToolCall
from ragen_tasks.episode.formats.base import up_to, wording_of
from ragen_tasks.episode.parts import memory_class
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.transcript import Check, Transcript
from ragen_tasks.episode.wording import Wording
from ragen_tasks.settings.keys import key
from ragen_tasks.settings.spec import counted
from ragen_tasks.spec import TaskSpec
from ragen_tasks.utils.seeds import rollout_seed

SEPARATOR = "||"


class GameSpec(TaskSpec):
    """A game's prompt, and its limits on actions."""

    #: The built-in games' versions hold them to escaping every tag, and to reading `||` in every reply.
    is_built_in: ClassVar[bool] = True

    instructions: str
    example: str | None = key("A real action, which the prompt shows inside `<answer>`", default=None)
    think: bool = key("`false` asks for answers without reasoning", default=True)
    max_actions_per_turn: PositiveInt = key("Moves in a reply")
    max_actions: PositiveInt | None = key("Moves in an episode", default=None)
    format_penalty: NonPositiveFloat = key("What a malformed turn costs", default=-0.1)

    @model_validator(mode="after")
    def _allow_notes(self) -> "GameSpec":
        if memory_class(self).needs_notes and (not self.think or self.format == "raw"):
            raise ValueError(
                f"under `memory: {self.memory}` a reply must restate what it needs, and this task asks for actions "
                "alone. Set `think: true` and `format: tags`"
            )
        return self

    @property
    def action_budget(self) -> int:
        """The most actions that an episode can hold."""
        in_turns = self.max_turns * self.max_actions_per_turn
        return min(in_turns, self.max_actions or in_turns)

    def is_self_contained(self) -> bool:
        return True  # a Gymnasium game that ships with the package has its code there too

    def limits_in_words(self) -> list[str]:
        in_all = [f"{self.max_actions} in all"] if self.max_actions else []
        return [*super().limits_in_words(), f"{counted(self.max_actions_per_turn, 'action')} a turn", *in_all]


class GymEnvironment(GameEnvironment[GameSpec]):
    """Each reply lists actions, and unknown words among them are skipped."""

    #: The actions that there are, or None where they are free text.
    words: Words | None = None
    #: How many of them the game has been given.
    actions_played = 0

    def _reset(self) -> Any:
        seed = rollout_seed(self._instance["seed"], self._rollout)
        first = self.env.reset(seed=seed, options={"instance": self._instance})
        self.words = self.env.action_space if isinstance(self.env.action_space, Words) else None
        return first

    def _opening(self, first: tuple[str, Mapping[str, Any]]) -> Opening:
        self._state, info = first
        self._checks = info.get("checks")
        return Opening(
            tools=[self._move()],
            instructions=self._spec.instructions.strip(),
            rules=self._rules(info),
            has_state=True,
            metrics=dict(info.get("metrics", {})),
        )

    async def step(self, calls: Sequence[ToolCall], is_last_turn: bool) -> StepResult:
        return await self._run(partial(self._play, calls))

    def state(self, turns_played: int, is_over: bool) -> State:
        spec, text = self._spec, self._wording.reworded(self._state)
        if spec.prompt == "short":
            return State(text)
        if is_over:
            return State(f"The game is over.\n{text}")
        budget = f" Actions left in the game: {self._actions_left}." if spec.max_actions else ""
        allowed = int(min(spec.max_actions_per_turn, self._actions_left))
        return State(f"Turn {turns_played + 1} of {spec.max_turns}.{budget}\n{text}", allowed, text)

    def finish(self, transcript: Transcript) -> None:
        if isinstance(self._checks, list):  # another author's game may mean something else by the key
            transcript.checks = [check for check in self._checks if isinstance(check, Check)]

    @property
    def _wording(self) -> Wording:
        return wording_of(self._spec)

    @property
    def _actions_left(self) -> float:
        return (self._spec.max_actions or math.inf) - self.actions_played

    def _play(self, calls: Sequence[ToolCall]) -> StepResult:
        result = StepResult(penalty=0.0 if calls else self._spec.format_penalty)
        refusals, unknown, wording = [], [], self._wording
        for call in calls:
            action = self.words.match(call.text) if self.words else call.text
            if action is None:
                result.calls.append(call.model_copy(update={"refused": True}))
                result.penalty = self._spec.format_penalty
                unknown.append(f"{call.text!r:.30}")
            elif result.stop_reason is None:
                refusals.append(self._play_one(action, result))
        if self._spec.prompt == "full":
            played = wording.separator.join(result.actions)
            news = f"You played {played}." if played else "Your reply held no valid action."
            skipped = wording.unknown_words.format(words=", ".join(unknown[:3])) if unknown else ""
            hidden = map(wording.reworded, refusals[:-1])  # the last one is in the state
            result.feedback = joined(" ", news, skipped, *hidden, f"Reward: {result.reward:g}.")
        return result

    def _play_one(self, action: str, result: StepResult) -> str:
        """Add what one action does to `result`. Gives the reason for a refusal, if there is one."""
        self._state, reward, terminated, truncated, info = self.env.step(action)
        self.actions_played += 1
        is_valid = bool(info.get("valid", True))
        data: dict[str, Any] = {} if info.get("effective", True) else {"effective": False}
        result.calls.append(ToolCall(name=MOVE, arguments={"action": action}, data=data, refused=not is_valid))
        if is_valid:
            result.actions.append(action)
        result.reward = round(result.reward + float(reward), 10)
        result.success = bool(info.get("success"))
        result.metrics.update(info.get("metrics", {}))
        self._checks = info.get("checks", self._checks)
        if terminated or truncated or self._actions_left == 0:
            result.stop_reason = StopReason.FINISHED if terminated else StopReason.ACTION_LIMIT
        return info.get("refusal", "")

    def _move(self) -> Tool:
        spec, words = self._spec, self.words
        samples = self._wording.samples
        usual = dict.fromkeys((words.words[0], words.words[-1])) if words else samples.get("free", ())
        shown = samples.get(spec.kind, usual)
        example = spec.example or f" {SEPARATOR} ".join(list(shown)[: spec.max_actions_per_turn])
        # One action in free text may hold the separator itself, as a shell command does.
        is_list = spec.max_actions_per_turn > 1 or words is not None or spec.is_built_in
        separator = SEPARATOR if is_list else None
        choices = tuple(words.words) if words else ()
        return Tool(
            MOVE, "action", example=example, choices=choices, separator=separator, max_calls=spec.max_actions_per_turn
        )

    def _rules(self, info: Mapping[str, Any]) -> str:
        spec = self._spec
        in_all = f" and {up_to(spec.max_actions)} in all" if spec.max_actions else ""
        lines = [
            str(info.get("rules", "")),
            f"Symbols: {info['legend']}." if "legend" in info else "",
            f"Actions: {', '.join(self.words.words)}." if self.words else "",
            f"Turns: {spec.max_turns}, with {up_to(spec.max_actions_per_turn)} a turn{in_all}. "
            f"A reply is cut off after {spec.max_tokens} tokens.",
        ]
        return "\n".join(filter(None, lines))
