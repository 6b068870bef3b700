"""An episode in the form that the report's script draws."""

from collections.abc import Sequence
from typing import Any

from ragen_tasks.episode import Message, Transcript, Turn
from ragen_tasks.episode.chat.call_syntax import CALL
from ragen_tasks.episode.formats.parsing import END_THINK, THINK, parse_reply
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.transcript import ToolSchema
from ragen_tasks.report.calls import agents_calls, argument_lines, early_calls, lanes, native_calls
from ragen_tasks.results.marks import aids_in_words
from ragen_tasks.results.played import Credit

LONG_TEXT = 400  # characters; gzip finds the repeats of shorter ones
_TURN_FIELDS = {
    *("reply", "kept", "well_formed", "actions", "observation", "asks"),
    *("reward", "penalty", "invalid_actions", "process_rewards", "prompt_tokens", "reply_tokens", "cut"),
}


def episode_data(transcript: Transcript, credit: Credit | None) -> dict[str, Any]:
    """Plain JSON, in which each message and each long text stands once."""
    contexts = [transcript.context(played) for played in range(len(transcript.turns) + 1)]
    messages: dict[tuple[str, str], int] = {}
    numbered = [
        [messages.setdefault(piece, len(messages)) for message in context for piece in _pieces(message)]
        for context in contexts
    ]
    turns = [_turn(turn, transcript.tools) for turn in transcript.turns]
    is_agents = bool(turns and transcript.turns[0].agent_call)
    for turn, more in zip(turns, _of_agent(transcript, contexts) if is_agents else _fates(transcript), strict=True):
        turn |= more
    for number, turn in enumerate(turns):
        turn["schemas"] = [_schema(schema) for schema in transcript.schemas(number)]
    for turn, advantage in zip(turns, credit.advantages if credit else (), strict=False):
        turn["advantage"] = advantage
    episode = {
        **transcript.model_dump(include={"system", "prompt", "metrics", "checks", "failure"}),
        "stack": "pops" in transcript.metrics or any(turn.is_edit for turn in transcript.turns),
        "aids": aids_in_words(transcript.example_tokens, transcript.prefill),
        "earlyCalls": early_calls(transcript.turns[0]) if turns else [],
        "whyNotKept": credit and credit.reason,
        "turns": turns,
        "messages": list(messages),
        "contexts": numbered,
    }
    texts = _Texts([turn.reply for turn in transcript.turns])
    return {"episode": texts.referred_to(episode) if texts.table else episode, "texts": texts.table}


def _fates(transcript: Transcript) -> list[dict[str, Any]]:
    """For each turn, the step at which it left the context, and the steps at which its observation was replaced."""
    fates: list[dict[str, Any]] = [{"left": None, "replaced": []} for _ in transcript.turns]
    before: dict[int, Turn] = {}
    for step, turn in enumerate(transcript.turns, start=1):
        after = transcript.view(step)
        for number, shown in (before | {step - 1: turn}).items():
            if number not in after:
                fates[number]["left"] = {"at": step, "how": "dropped" if number in turn.dropped else "popped"}
            elif (text := after[number].observation) != shown.observation:
                how = "replaced" if number in turn.replaced else "popped"
                fates[number]["replaced"].append({"at": step, "how": how, "text": text})
        before = after
    return fates


def _of_agent(transcript: Transcript, contexts: Sequence[Sequence[Message]]) -> list[dict[str, Any]]:
    places = lanes(transcript, contexts)
    continuations = {place.continues: context for place, context in zip(places, contexts, strict=False)}
    return [
        place._asdict() | {"calls": agents_calls(turn, continuations.get(number, ()))}
        for number, (turn, place) in enumerate(zip(transcript.turns, places, strict=True))
    ]


class _Texts:
    """Holds each long text once. A reply's reasoning would else stand in the page four times."""

    def __init__(self, replies: Sequence[str]) -> None:
        self._replies = [reply for reply in replies if len(reply) > LONG_TEXT]
        self.table = list(self._replies)
        self._places: dict[str, list[int]] = {}

    def referred_to(self, value: Any) -> Any:
        """Plain JSON, with {"$": [number in the table, start, end]} for each long text."""
        if isinstance(value, dict):
            return {key: self.referred_to(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.referred_to(inner) for inner in value]
        if not isinstance(value, str) or len(value) <= LONG_TEXT:
            return value
        if value not in self._places:
            self._places[value] = self._place(value)
        return {"$": self._places[value]}

    def _place(self, text: str) -> list[int]:
        for number, reply in enumerate(self._replies):
            if (at := reply.find(text)) >= 0:
                start = _javascript_length(reply[:at])
                return [number, start, start + _javascript_length(text)]
        self.table.append(text)
        return [len(self.table) - 1, 0, _javascript_length(text)]


def _javascript_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _pieces(message: Message) -> list[tuple[str, str]]:
    """A message with a label, or each part of a running text with its own."""
    if "parts" not in message:
        return [_message(message)]
    pieces = []
    for part in message["parts"]:
        limit = f", truncated at {part['max_tokens']} tokens" if part.get("max_tokens") else ""
        writer = "the model" if part["role"] == "assistant" else f"the environment{limit}"
        pieces.append((f"running text, from {writer}", part["content"]))
    return pieces


def _message(message: Message) -> tuple[str, str]:
    """Its role, and its text with a paragraph for each native function call."""
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = [f"Call of {own['name']}\n{argument_lines(own['arguments'])}" for own in functions]
    return message["role"], joined("\n\n", message.get("content") or "", *calls)


def _schema(schema: ToolSchema) -> tuple[str, str]:
    """A tool's name, and all else that the model is told of it."""
    function = schema["function"]
    return function["name"], argument_lines({key: value for key, value in function.items() if key != "name"})


def _turn(turn: Turn, tools: Sequence[str]) -> dict[str, Any]:
    fields = turn.model_dump(include=_TURN_FIELDS)
    if not (turn.agent_call or turn.written_calls):
        return fields | _parts(turn, tools)
    reasoning, _, said = turn.reply.rpartition(END_THINK)
    fields["reasoning"] = reasoning.strip().removeprefix(THINK)
    if turn.agent_call:
        return fields | {"body": turn.kept}
    body, kept = said.partition(CALL)[0].strip(), _message(turn.messages(0)[0])[1]
    return fields | {"body": body, "kept": kept, "calls": native_calls(turn, tools)}


def _parts(turn: Turn, tools: Sequence[str]) -> dict[str, str | None]:
    """A reply as its episode read it: the reasoning, the body of the action, and what was ignored after that.

    `tool` names the action, unless it is a list of a game's moves.
    """
    names = [call.name for call in turn.calls] or tools
    tool = turn.memory_action or next((action for action in turn.actions if action in names), None)
    tags = [name for name in ("answer", *tools, tool) if name and name != "think"]
    parsed = parse_reply(turn.reply, ["think"] if tool == "think" else tags, any_case="conclusion" in tools)
    block = parsed.thought if tool == "think" else parsed.block
    if block is None and not turn.well_formed:
        return {}
    if block is None:  # a format without tags
        reasoning, _, body = turn.reply.rpartition(END_THINK)
        return {"tool": tool, "reasoning": reasoning.strip().removeprefix(THINK), "body": turn.note or body.strip()}
    reasoning = turn.reply[: block.start].strip()
    if reasoning.endswith(END_THINK):
        reasoning = reasoning.removeprefix(THINK).removesuffix(END_THINK).strip()
    return {"tool": tool, "reasoning": reasoning, "body": block.body, "ignored": turn.reply[block.end :].strip()}
