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
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import gymnasium

from ragen_tasks.envs.games.spaces import Words
from ragen_tasks.envs.games.spec import GameSpec
from ragen_tasks.episode import Environment, Instance, Opening, State, StepResult, StopReason, Tool, ToolCall
from ragen_tasks.episode.formats.base import up_to
from ragen_tasks.episode.transcript import Check, Transcript
from ragen_tasks.utils.seeds import rollout_seed

T = TypeVar("T")

MOVE = "answer"  # the name of a game's one tool
SEPARATOR = "||"


class GameEnvironment(Environment):
    """Each reply lists actions, and unknown words among them are skipped. The game runs on the event loop."""

    def __init__(self, spec: GameSpec, make_env: Callable[[], gymnasium.Env], instance: Instance, rollout: int) -> None:
        self._spec, self._make_env, self._instance, self._rollout = spec, make_env, instance, rollout
        self._actions_left = spec.max_actions or math.inf
        #: The game, from the reset on.
        self.env: Any = None
        #: The actions that there are, or None where they are free text.
        self.words: Words | None = None
        #: How many of them the game has been given.
        self.actions_played = 0
        self._checks: Any = None

    async def reset(self) -> Opening:
        info = await self._run(self._reset)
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
        spec = self._spec
        if spec.prompt == "short":
            return State(self._state)
        if is_over:
            return State(f"The game is over.\n{self._state}")
        budget = f" Actions left in the game: {self._actions_left}." if spec.max_actions else ""
        allowed = int(min(spec.max_actions_per_turn, self._actions_left))
        return State(f"Turn {turns_played + 1} of {spec.max_turns}.{budget}\n{self._state}", allowed, self._state)

    def finish(self, transcript: Transcript) -> None:
        if isinstance(self._checks, list):  # another author's game may mean something else by the key
            transcript.checks = [check for check in self._checks if isinstance(check, Check)]

    async def close(self) -> None:
        await self._run(self._close)

    async def _run(self, call: Callable[[], T]) -> T:
        """All that touches `env` goes through here."""
        return call()

    def _reset(self) -> Mapping[str, Any]:
        self.env = self._make_env()
        seed = rollout_seed(self._instance["seed"], self._rollout)
        self._state, info = self.env.reset(seed=seed, options={"instance": self._instance})
        self._checks = info.get("checks")
        self.words = self.env.action_space if isinstance(self.env.action_space, Words) else None
        return info

    def _close(self) -> None:
        if self.env is not None:
            self.env.close()

    def _play(self, calls: Sequence[ToolCall]) -> StepResult:
        result = StepResult(penalty=0.0 if calls else self._spec.format_penalty)
        refusals = []
        for call in calls:
            action = self.words.match(call.text) if self.words else call.text
            if action is None:
                result.calls.append(call.model_copy(update={"refused": True}))
                result.penalty = self._spec.format_penalty
            elif result.stop_reason is None:
                refusals.append(self._play_one(action, result))
        if self._spec.prompt == "full":
            news = f"You played {', '.join(result.actions)}." if result.actions else "Your reply held no valid action."
            hidden = filter(None, refusals[:-1])  # the last one is in the state
            result.feedback = " ".join([news, *hidden, f"Reward: {result.reward:g}."])
        return result

    def _play_one(self, action: str, result: StepResult) -> str:
        """Add what one action does to `result`. Gives the reason for a refusal, if there is one."""
        self._state, reward, terminated, truncated, info = self.env.step(action)
        self._actions_left -= 1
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
        shown = dict.fromkeys((words.words[0], words.words[-1])) if words else ["an action", "the next action"]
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
