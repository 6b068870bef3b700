"""The record of an episode. Its JSON is a stored format: raise `format_version` when old files need migrating."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel, JsonValue

Message = dict[str, Any]  # "role" and "content", and under native function calling OpenAI's other keys
ToolSchema = dict[str, Any]  # as in OpenAI's `tools`

#: In a conversation, this answers a call whose result was popped, since roles must alternate.
REMOVED = "(removed)"


class StopReason(str, Enum):
    """Why an episode ended."""

    FINISHED = "finished"  # the game ended, or the agent gave its conclusion
    TURN_LIMIT = "turn_limit"
    ACTION_LIMIT = "action_limit"
    CONTEXT_OVERFLOW = "context_overflow"
    CODE_ERROR = "code_error"  # a reply made the environment, the agent or the outcome function fail
    FAILED = "failed"  # an infrastructure error, of a server or an environment: the episode has no score


class ToolCall(BaseModel):
    """One call of the environment."""

    name: str
    arguments: dict[str, JsonValue]
    data: dict[str, JsonValue] = {}  # what the environment records of it, such as the passages that were shown
    refused: bool = False  # it was no valid action

    @property
    def text(self) -> str:
        """The arguments' values as one text. A built-in tool has one argument."""
        return " ".join(map(str, self.arguments.values()))

    @property
    def error(self) -> JsonValue:
        """Of a user's tool: "raised", "timeout" or None."""
        return self.data.get("error")

    @property
    def had_effect(self) -> bool:
        """False if it was refused, or the environment said that it changed nothing."""
        return not self.refused and self.data.get("effective") is not False


class WrittenCall(BaseModel):
    """A native function call as it stands in the context, with the message that answers it."""

    name: str
    arguments: dict[str, JsonValue]
    result: str = ""


class AgentCall(BaseModel):
    """An agent's request, and the message that answered it. An episode's requests form a tree.

    The context is the first `shared` messages of the parent's context and answer, followed by `messages`.
    """

    parent: int | None = None  # the earlier turn with which it shares the most
    shared: int = 0
    messages: list[Message]
    tools: list[ToolSchema] | None = None  # None stands for the parent's
    answer: Message


class Turn(BaseModel, frozen=True):
    """One reply and what came of it."""

    reply: str  # all that the model wrote
    kept: str  # the part that stays in its context
    well_formed: bool
    actions: list[str] = []  # those that were carried out: a game's moves, or the name of the tool
    calls: list[ToolCall] = []  # those that reached the environment
    written_calls: list[WrittenCall] = []  # under native function calling. `observation` joins their results
    agent_call: AgentCall | None = None  # where the user's agent wrote the context
    memory_action: str | None = None  # the tool of a reply that only writes to the context, such as "summary"
    note: str | None = None  # what it wrote
    observation: str = ""  # the user message that answers the reply; empty after a conclusion
    popped: int = 0  # how many earlier turns left the context before this one entered it
    popped_result: bool = False  # the observation of the turn under this one left the context, and its reply stayed
    dropped: list[int] = []  # the turns, counted from 0, that left the context after this one entered it
    replaced: dict[int, str] = {}  # by a turn's number, the text that stands for its observation from now on
    asks: str | None = None  # the observation ends with a request for this note, which the next reply is taken as
    reward: float = 0.0
    penalty: float = 0.0  # hidden from the model
    invalid_actions: int = 0  # how many were refused, beside those carried out
    native: dict[str, Any] | None = None  # what an API sent with its calls: ids, reasoning and signatures
    process_rewards: dict[str, float] = {}  # by kind; only training rates actions

    # What the driver knows of the call. None where its backend does not say.
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cut: bool | None = None  # the reply reached the token limit
    entropy: float | None = None  # of the next-token distributions, in nats, summed over the reply's tokens

    @property
    def moves(self) -> list[str]:
        """What was carried out in the environment, each action with its arguments."""
        if self.memory_action:
            return []
        return [f"{call.name} {call.text}" for call in self.calls if not call.refused] if self.calls else self.actions

    @property
    def is_pop(self) -> bool:
        """Whether it took anything off the stack."""
        return self.popped > 0 or self.popped_result

    @property
    def is_edit(self) -> bool:
        """Whether the next context is more than this one's with the turn appended."""
        return self.is_pop or bool(self.dropped or self.replaced)

    def without_result(self, stand_in: str) -> "Turn":
        """A copy in which `stand_in` answers the reply and each of its calls, which have no data."""
        calls = [call.model_copy(update={"data": {}}) for call in self.calls]
        written = [call.model_copy(update={"result": stand_in}) for call in self.written_calls]
        return self.model_copy(update={"observation": stand_in, "calls": calls, "written_calls": written})

    def with_paragraph(self, text: str) -> "Turn":
        """A copy in which one more paragraph ends what answers the reply."""
        observation = f"{self.observation}\n\n{text}" if self.observation else text
        last = [call.model_copy(update={"result": f"{call.result}\n\n{text}"}) for call in self.written_calls[-1:]]
        return self.model_copy(update={"observation": observation, "written_calls": self.written_calls[:-1] + last})

    def messages(self, number: int) -> list[Message]:
        """The turn as it stands in a context. `number` is its own, and names its calls."""
        if not self.written_calls:
            reply = self.kept if self.kept.strip() else "(no reply)"  # some chat APIs refuse an empty message
            said = with_native({"role": "assistant", "content": reply}, self.native)
            return [said, {"role": "user", "content": self.observation}]
        calls = [  # Mistral's ids have nine letters or digits
            {
                "id": f"c{number:04d}{place:04d}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for place, call in enumerate(self.written_calls)
        ]
        said = with_native({"role": "assistant", "content": self.kept, "tool_calls": calls}, self.native)
        answered = zip(said["tool_calls"], self.written_calls, strict=True)
        return [said, *({"role": "tool", "tool_call_id": call["id"], "content": own.result} for call, own in answered)]


class Check(BaseModel):
    """One thing that the environment's verdict rests on. It is for people, and the model never sees it."""

    name: str
    wanted: str
    got: str = ""
    met: bool


class Window(BaseModel):
    """A context that holds only the last turns."""

    turns: int
    preamble: str  # the part of the prompt that stays; the observation before the oldest turn in view follows it


class RunningText(BaseModel):
    """A context in which all turns are one assistant message, which the model continues."""

    separator: str = ""  # follows each reply
    max_observation_tokens: int | None = None

    def message(self, turns: Sequence[Turn]) -> Message:
        """The text so far. Its `parts` are the replies and observations, each of which is encoded alone."""
        parts: list[Message] = []
        for turn in turns:
            parts.append({"role": "assistant", "content": turn.kept + self.separator})
            if turn.observation:
                parts.append({"role": "user", "content": turn.observation, "max_tokens": self.max_observation_tokens})
        return {"role": "assistant", "content": "".join(part["content"] for part in parts), "parts": parts}


class Transcript(BaseModel):
    """A whole episode: enough to rebuild every context that the model saw."""

    format_version: Literal[1] = 1
    task: str
    kind: str | None = None
    instance: str
    instance_hash: str | None = None  # of its content, by which runs are paired
    rollout: int
    grade: str | None = None  # the instance's difficulty, in a graded set
    system: str | None = None
    examples: list[Message] = []  # episodes that stand before the prompt
    example_tokens: int = 0  # what they add to each context. The task's budget does not count them
    prefill: str | None = None  # the model was made to start each reply with this, but for a note that was asked for
    prompt: str
    tools: list[str] = []  # the names of those that the model could call
    tool_schemas: list[ToolSchema] = []  # what it was told of them, under native function calling
    history: Window | None = None
    running_text: RunningText | None = None
    turns: list[Turn] = []
    stop_reason: StopReason | None = None
    success: bool = False
    answer: str | None = None  # the final one, in a task that asks a question
    metrics: dict[str, float] = {}  # the task's own figures for this episode; results hold the mean of each
    checks: list[Check] = []
    uncached_input_tokens: int | None = None  # of all prompts, less the longest prefix that each shares with an earlier
    failure: str | None = None  # the cause, when the stop reason is FAILED or CODE_ERROR

    @property
    def name(self) -> str:
        """How messages refer to this episode."""
        return f"{self.task} instance {self.instance!r}, rollout {self.rollout}"

    @property
    def score(self) -> float:
        """All rewards and penalties."""
        return sum(turn.reward + turn.penalty for turn in self.turns)

    def own_tool_calls(self) -> list[ToolCall]:
        """The calls that reached one of the user's tools."""
        return [call for turn in self.turns for call in turn.calls if "result" in call.data and not call.refused]

    def amend(self, number: int, **changes: Any) -> None:
        """Replace one turn by a copy with other values. Turns are frozen, so that no rule changes one unrecorded."""
        self.turns[number] = self.turns[number].model_copy(update=changes)

    def view(self, after: int | None = None) -> dict[int, Turn]:
        """The turns that are in the context after that many, by default now, under their numbers from 0."""
        shown: dict[int, Turn] = {}
        for number, turn in enumerate(self.turns[:after]):
            if turn.popped_result:
                top = next(reversed(shown))
                shown[top] = shown[top].without_result("" if self.running_text else REMOVED)
            for _ in range(turn.popped and min(turn.popped, len(shown))):
                shown.popitem()
            shown[number] = turn
            for replaced, text in turn.replaced.items():
                shown[replaced] = shown[replaced].without_result(text)
            for dropped in turn.dropped:
                shown.pop(dropped, None)
        return shown

    def in_view(self, after: int | None = None) -> list[int]:
        """The numbers of `view`."""
        return list(self.view(after))

    def stack(self, after: int | None = None) -> list[Turn]:
        """The turns of `view`."""
        return list(self.view(after).values())

    def context(self, after: int | None = None) -> list[Message]:
        """What the model sees after that many turns; by default, now. Under an agent, that is its next request."""
        if self.turns and self.turns[0].agent_call:
            number = len(self.turns) if after is None else after
            return self._path(number)[:-1] if number < len(self.turns) else self._path(len(self.turns) - 1)
        messages = [{"role": "system", "content": self.system}] if self.system else []
        opening, played = self.prompt, self.turns[:after]
        shown = self.view(after)
        if self.history and (oldest := len(played) - self.history.turns) > 0:
            opening = "\n\n".join(filter(None, [self.history.preamble, played[oldest - 1].observation]))
            shown = dict(enumerate(played[oldest:], start=oldest))
        messages += [*self.examples, {"role": "user", "content": opening}]
        if self.running_text:
            return [*messages, self.running_text.message(list(shown.values()))]
        for number, turn in shown.items():
            messages += turn.messages(number)
        return messages

    def schemas(self, number: int) -> list[ToolSchema]:
        """The tools that the model could call natively in one of its turns, counted from 0."""
        call = self.turns[number].agent_call
        while call and call.tools is None and call.parent is not None:
            call = self.turns[call.parent].agent_call
        return call.tools or [] if call else self.tool_schemas

    def _path(self, number: int) -> list[Message]:
        """The context of one of an agent's calls, and its answer."""
        calls, call = [], self.turns[number].agent_call
        while call:
            calls.append(call)
            call = None if call.parent is None else self.turns[call.parent].agent_call
        messages: list[Message] = []
        for call in reversed(calls):
            messages[call.shared :] = [*call.messages, call.answer]
        return messages


def with_native(message: Message, native: dict[str, Any] | None) -> Message:
    """An assistant message with the ids that its API gave the calls, and under "native" all else that must go back."""
    if not native:
        return message
    calls, unused = [], list(native["calls"])
    for call in message.get("tool_calls", ()):
        own = next((own for own in unused if own["name"] == call["function"]["name"] and own["id"]), call)
        unused = [other for other in unused if other["id"] != own["id"]]
        calls.append({**call, "id": own["id"]})
    return {**message, **({"tool_calls": calls} if calls else {}), "native": native}


def unfolded(context: Sequence[Message]) -> list[Message]:
    """A context with a message for each part of a running text, so that the role says who wrote it."""
    return [part for message in context for part in message.get("parts", [message])]


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Plain JSON with each of its texts changed, keys too."""
    if isinstance(value, dict):
        return {map_texts(key, change): map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def failures_in_words(failed: Sequence[Transcript], most: int = 5) -> str:
    """An indented line for each of the first few episodes, with its name and the cause."""
    lines = [f"  {transcript.name}: {transcript.failure}" for transcript in failed[:most]]
    if len(failed) > most:
        lines.append(f"  and {len(failed) - most} more, whose transcripts give their causes")
    return "\n".join(lines)
