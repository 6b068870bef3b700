"""An episode in the form that the report's script draws."""

import json
from collections.abc import Sequence
from typing import Any

from ragen_tasks.episode import Message, Transcript, Turn
from ragen_tasks.episode.formats.parsing import END_THINK, THINK, parse_reply
from ragen_tasks.results.played import Credit

LONG_TEXT = 400  # characters; gzip finds the repeats of shorter ones
_TURN_FIELDS = {
    *("reply", "kept", "well_formed", "actions", "observation", "popped", "popped_result", "dropped"),
    *("reward", "penalty", "invalid_actions", "process_rewards", "prompt_tokens", "reply_tokens", "cut"),
}


def episode_data(transcript: Transcript, credit: Credit | None) -> dict[str, Any]:
    """Plain JSON, in which each message and each long text stands once."""
    messages: dict[tuple[str, str], int] = {}
    contexts = [
        [messages.setdefault(shown, len(messages)) for one in transcript.context(played) for shown in _pieces(one)]
        for played in range(len(transcript.turns) + 1)
    ]
    turns = [_turn(turn, transcript.tools) for turn in transcript.turns]
    for number, turn in enumerate(turns):
        if schemas := transcript.schemas(number):
            turn["schemas"] = "\n".join(map(_as_json, schemas))
    for turn, advantage in zip(turns, credit.advantages if credit else (), strict=False):
        turn["advantage"] = advantage
    episode = {
        **transcript.model_dump(include={"system", "prompt", "metrics", "checks", "failure"}),
        "stack": "pops" in transcript.metrics or any(turn.dropped for turn in transcript.turns),
        "turns": turns,
        "messages": list(messages),
        "contexts": contexts,
    }
    texts = _Texts([turn.reply for turn in transcript.turns])
    return {"episode": texts.referred_to(episode) if texts.table else episode, "texts": texts.table}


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
    """Its role, and its text with a line for each native function call."""
    calls = [_as_json(call["function"]) for call in message.get("tool_calls") or ()]
    return message["role"], "\n".join(filter(None, [message.get("content"), *calls]))


def _turn(turn: Turn, tools: Sequence[str]) -> dict[str, Any]:
    fields = turn.model_dump(include=_TURN_FIELDS)
    if not (turn.agent_call or turn.written_calls):
        return fields | _parts(turn, tools)
    # Native calls, and whatever an agent made of a reply.
    reasoning, _, said = turn.reply.rpartition(END_THINK)
    fields |= {"reasoning": reasoning.strip().removeprefix(THINK), "body": said.strip()}
    fields["tool"] = ", ".join(dict.fromkeys(call.name for call in turn.written_calls or turn.calls)) or None
    fields["calls"] = [[call.name, _as_json(call.arguments), call.refused] for call in turn.calls]
    if call := turn.agent_call:
        return fields | {"parent": call.parent, "shared": call.shared}
    return fields | {"kept": _message(turn.messages(0)[0])[1]}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parts(turn: Turn, tools: Sequence[str]) -> dict[str, str | None]:
    """A reply as its episode read it: the reasoning, the body of the action, and what was ignored after that.

    `tool` names the action, unless it is a list of a game's moves.
    """
    names = [call.name for call in turn.calls] or tools
    tool = next((action for action in turn.actions if action in names), None)
    tags = ["answer", *(name for name in tools if name != "think")]
    parsed = parse_reply(turn.reply, ["think"] if tool == "think" else tags, any_case="conclusion" in tools)
    block = parsed.thought if tool == "think" else parsed.block
    if block is None and not turn.well_formed:
        return {}
    if block is None:  # a format without tags
        reasoning, _, body = turn.reply.rpartition(END_THINK)
        return {"tool": tool, "reasoning": reasoning.strip().removeprefix(THINK), "body": body.strip()}
    reasoning = turn.reply[: block.start].strip()
    if reasoning.endswith(END_THINK):
        reasoning = reasoning.removeprefix(THINK).removesuffix(END_THINK).strip()
    return {"tool": tool, "reasoning": reasoning, "body": block.body, "ignored": turn.reply[block.end :].strip()}
