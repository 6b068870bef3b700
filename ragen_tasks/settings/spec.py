"""The keys that every task has."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import JsonValue, NonNegativeFloat, PositiveInt, field_validator, model_validator

from ragen_tasks.errors import InputError, suggest
from ragen_tasks.settings.keys import Settings, Trait, key
from ragen_tasks.settings.tools import McpEntry, parse_entry

if TYPE_CHECKING:
    from ragen_tasks.episode import Task

#: Seconds for users' code where `step_timeout` sets no limit.
DEFAULT_TIMEOUT = 120

_A_LABEL = Trait.UNRANKED, Trait.EVALUATION
_OF_THE_HARNESS = Trait.OPERATIONAL, Trait.EVALUATION


class TaskSpec(Settings):
    """A task's settings. Each kind of task adds its own keys, and is an entry point in `ragen_tasks.kinds`."""

    #: The values of `outcome` that need no code of the user's.
    built_in_outcomes: ClassVar[tuple[str, ...]] = ()
    #: What reports call an episode that finished unsuccessfully, and the players behind the floor and the ceiling.
    loss_label: ClassVar[str] = "Lost"
    bound_labels: ClassVar[tuple[str, str]] = ("random play", "optimal play")
    #: For a leaderboard: what the model does, and what counts as a success.
    about: ClassVar[str] = ""

    task: str = key("Its name", *_A_LABEL)
    version: PositiveInt = key("Rises when its scores would change", *_A_LABEL, Trait.RESUMABLE)
    format_version: Literal[1] = key("That of the YAML format", *_A_LABEL, default=1)
    kind: str = key("Which environment it has. `extends` brings it, and `env_id` alone means `game`", Trait.EVALUATION)

    rollouts: PositiveInt = key("Episodes for each instance", Trait.UNRANKED, Trait.EVALUATION)
    temperature: NonNegativeFloat = key("At which replies are sampled", Trait.EVALUATION)
    max_turns: PositiveInt = key("Replies in an episode")
    max_tokens: PositiveInt = key("Tokens in a reply")
    max_context_tokens: PositiveInt = key("Tokens in a prompt with its reply")

    memory: str = key("[Which turns stay in the context](episodes.md#memory)", Trait.CODE)
    history: int | None = key("Turns that stay under `window`, which it implies; or under `mask`", default=None, ge=0)
    memory_args: dict[str, JsonValue] | None = key("The memory rule's own parameters", default=None)
    pop_rule: Literal["stretch", "one", "paper"] = key("What a pop removes under `memory: stack`", default="stretch")
    without_actions: tuple[Literal["plan", "summary", "backtrack"], ...] = key("Memory actions to omit", default=())

    format: str = key("[How replies are written](episodes.md#format)", Trait.CODE, default="tags")
    strict: bool = key("[Read replies](episodes.md#replies) as strictly as the papers do", default=False)
    prefill: str | None = key("[What each reply starts with](episodes.md#prefill)", Trait.UNRANKED, default=None)
    max_observation_tokens: PositiveInt | None = key("Of an observation in [running text](protocols.md)", default=None)
    retry_note: str | None = key("What answers a reply with no action, in running text", default=None, min_length=1)

    prompt: Literal["full", "short"] = key("`short` omits instructions and feedback, for tiny models", default="full")
    prompt_version: Literal[1, 2] = key("1 has [the earlier prompts](tasks.md#versions), and is `strict`", default=2)
    system: str | None = key("The system message, in place of the instance's own", default=None)
    instructions: str | None = key("In place of the environment's", default=None)
    prompt_template: str | None = key("[A Jinja template](episodes.md) of the first message", default=None)
    show_room: bool = key("Each observation says how many tokens the context has left", default=False)
    num_fewshot: int = key("How many episodes stand before the prompt", Trait.UNRANKED, default=0, ge=0, le=64)
    examples: Path | None = key(
        "[A run or a file of those](episodes.md#examples), for the teacher's", Trait.PATH, Trait.UNRANKED, default=None
    )

    tools: tuple[str | McpEntry, ...] = key("[Your own tools](tools.md)", Trait.CODE, default=())
    tool_timeout: float = key("Seconds for each call of one", default=30, gt=0, le=10**6)
    max_tool_chars: int = key("The characters of a result that are shown", default=4000, ge=100)
    outcome: str | None = key("What scores an episode, in place of the environment's rewards", Trait.CODE, default=None)
    agent: str | None = key("[A function that calls the model itself](agents.md)", Trait.CODE, default=None)

    step_timeout: float | None = key(
        "Seconds for an environment's reset, step or close", Trait.OPERATIONAL, default=DEFAULT_TIMEOUT, gt=0, le=10**6
    )
    max_open_envs: PositiveInt | None = key("How many episodes are played at once", Trait.OPERATIONAL, default=None)
    check_server: bool = key("[A careless server](servers.md#marks) stops the run", Trait.OPERATIONAL, default=True)
    max_failed_share: float = key("Of episodes with infrastructure errors", *_OF_THE_HARNESS, default=0.05, ge=0, lt=1)
    grad_norm: bool = key("Report [the gradient norm](metrics.md#gradient-norm)", *_OF_THE_HARNESS, default=False)
    collapse: bool = key("Report [template collapse](metrics.md)", *_OF_THE_HARNESS, default=False)

    @abstractmethod
    def open(self) -> "Task":
        """The playable task."""

    def open_version(self, version: int) -> "Task":
        """A built-in task under the rules of one of its versions, so that entries of that version can be replayed."""
        if version == self.version:
            return self.open()
        if version != self.version - 1:
            raise InputError(f"{self.task} has no version {version} in this release. Its version is {self.version}.")
        return self.model_copy(update={"version": version, "prompt_version": 1}).open()

    @classmethod
    def default_memory(cls, keys: Mapping[str, Any]) -> str:
        """The memory of a task that names none, and has no `history` and no `agent`."""
        return "full"

    @classmethod
    def memory_of(cls, keys: Mapping[str, Any]) -> str:
        """The memory that a task's keys name or imply."""
        if keys.get("memory") is not None:
            return keys["memory"]
        if keys.get("history") is not None:
            return "window"
        return "full" if keys.get("agent") else cls.default_memory(keys)

    @classmethod
    def difficulty(cls, instance: dict[str, Any]) -> tuple[int, str] | None:
        """An instance's place in the order from easy to hard, and a label for reports. None where it does not show."""
        return None

    @property
    def outcome_function(self) -> str | None:
        """`outcome`, if it names the user's code."""
        return None if self.outcome in self.built_in_outcomes else self.outcome

    @property
    def code_timeout(self) -> float:
        """Seconds for an agent, an outcome function or a tool's set-up, which always have a limit."""
        return self.step_timeout or DEFAULT_TIMEOUT

    def is_self_contained(self) -> bool:
        """Whether anyone can replay its episodes with this package, and no code or questions from elsewhere."""
        return False

    def needs_catalogue(self) -> bool:
        """Whether it shows other people's product text, which the package does not hold and no site may show."""
        return False

    def brings_validation_set(self) -> bool:
        """Whether it names validation instances that go with a user's training file, so that none are held out."""
        return False

    def limits_in_words(self) -> list[str]:
        """Its limits on play, for a leaderboard's heading."""
        return [counted(self.max_turns, "turn")]

    @field_validator("tools", mode="before")
    @classmethod
    def _read_tools(cls, entries: Any) -> Any:
        if entries is not None and not isinstance(entries, list | tuple):
            raise ValueError(f"give a list, such as [tools.py:add], not {entries!r}")
        return [parse_entry(entry) for entry in entries or ()]

    @field_validator("outcome")
    @classmethod
    def _name_an_outcome(cls, outcome: str | None) -> str | None:
        if outcome is None or outcome in cls.built_in_outcomes or ":" in outcome:
            return outcome
        if not cls.built_in_outcomes:
            raise ValueError(f"this task has no gold answers, so give file.py:function, not {outcome!r}")
        choice = suggest(outcome, cls.built_in_outcomes)
        raise ValueError(f"there is no outcome {outcome!r}. {choice} Your own is file.py:function")

    @model_validator(mode="after")
    def _leave_room_for_a_prompt(self) -> "TaskSpec":
        if self.max_tokens >= self.max_context_tokens:
            raise ValueError(
                f"max_tokens ({self.max_tokens}) leaves no room for a prompt. "
                f"Raise max_context_tokens ({self.max_context_tokens})."
            )
        return self

    @model_validator(mode="after")
    def _leave_the_context_to_the_agent(self) -> "TaskSpec":
        unheeded = ("format", "strict", "prefill", "num_fewshot", "examples", "show_room")
        defaults = {name: type(self).model_fields[name].default for name in unheeded}
        for name, default in {"memory": "full", **defaults}.items():
            if self.agent and getattr(self, name) != default:
                fix = "null" if default is None else default
                raise ValueError(f"an `agent` writes its own contexts, so `{name}` has no effect. Set it to {fix}")
        return self


def counted(count: int, unit: str) -> str:
    """Such as "1 turn" or "5 turns"."""
    return f"{count} {unit}" if count == 1 else f"{count} {unit}s"
