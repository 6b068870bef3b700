"""The keys that all games have."""

from typing import ClassVar

from pydantic import NonPositiveFloat, PositiveInt, model_validator

from ragen_tasks.episode.parts import memory_class
from ragen_tasks.settings.keys import key
from ragen_tasks.settings.spec import counted
from ragen_tasks.spec import TaskSpec


class GameSpec(TaskSpec):
    """A game's prompt, and its limits on actions."""

    #: The built-in games' versions hold them to escaping every tag, and to reading `||` in every reply.
    is_built_in: ClassVar[bool] = True

    instructions: str
    example: str | None = key("What the prompt shows inside `<answer>`", default=None)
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
        return self.is_built_in

    def limits_in_words(self) -> list[str]:
        in_all = [f"{self.max_actions} in all"] if self.max_actions else []
        return [*super().limits_in_words(), f"{counted(self.max_actions_per_turn, 'action')} a turn", *in_all]
