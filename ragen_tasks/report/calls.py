"""Who called whom in an episode: each tool call with its result, and an agent's requests in lanes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ragen_tasks.episode import Message, ToolCall, Transcript, Turn


class Place(NamedTuple):
    """Where one of an agent's requests stands. A lane is one conversation, such as a worker's. Turns count from 0."""

    lane: int
    continues: int | None = None  # the turn whose reply is the last one in its context
    started_by: int | None = None  # of a new conversation, the turn whose reply gave it its task


def lanes(transcript: Transcript, contexts: Sequence[Sequence[Message]]) -> list[Place]:
    """The endpoint sees only requests, so a link is drawn only where one reply, and no other, explains a context.

    Shared messages explain nothing: workers with one system prompt have no more to do with each other than that.
    """
    answers = [turn.agent_call.answer for turn in transcript.turns if turn.agent_call]
    places: list[Place] = []
    ends: list[int] = []  # each lane's latest turn
    for number, context in enumerate(contexts[: len(answers)]):
        said = next((message for message in reversed(context) if message["role"] == "assistant"), None)
        alike = [end for end in ends if said and _repeats(said, answers[end])]
        exact = [end for end in alike if context[: len(contexts[end])] == contexts[end]]
        if exact or len(alike) == 1:
            previous = max(exact or alike, key=lambda end: len(contexts[end]))
            places.append(Place(places[previous].lane, continues=previous))
            ends[places[previous].lane] = number
            continue
        call = transcript.turns[number].agent_call
        if call and call.parent is not None and call.shared > len(contexts[call.parent]):  # a second continuation
            places.append(Place(len(ends), continues=call.parent))
        elif said:  # it goes on from some reply, in a form that we do not recognise
            places.append(Place(len(ends)))
        else:
            bosses = [end for end in ends if _gives_task(answers[end], contexts[end], context, transcript.tools)]
            places.append(Place(len(ends), started_by=bosses[0] if len(bosses) == 1 else None))
        ends.append(number)
    return places


def _repeats(message: Message, answer: Message) -> bool:
    """Frameworks drop the text beside calls, write calls out as text, or add to a reply's end."""
    if calls := answer.get("tool_calls"):
        marks = (mark for call in calls for mark in (call["id"], call["function"]["name"]))
        return _functions(message) == _functions(answer) or all(mark in message["content"] for mark in marks)
    text, written = message["content"].strip(), answer["content"].strip()
    return text.startswith(written) if written else not (text or _functions(message))


def _gives_task(answer: Message, before: Sequence[Message], context: Sequence[Message], tools: Sequence[str]) -> bool:
    """Whether a reply wrote a new conversation's last message, or a call of the agent's own tools is quoted in it."""

    def is_new(text: str) -> bool:
        return bool(text) and not any(text in message["content"] for message in before)

    task = context[-1]["content"].strip()
    own = (function for function in _functions(answer) if function["name"] not in tools)
    orders = (max(map(_as_text, function["arguments"].values()), key=len, default="").strip() for function in own)
    is_quoted = any(order == task or (order in task and is_new(order)) for order in orders)
    return is_quoted or (task in answer["content"] and is_new(task))


def _functions(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls") or ()]


def native_calls(turn: Turn, tools: Sequence[str]) -> list[dict[str, Any]]:
    """Those of a reply in the built-in loop, as the context holds them."""
    return [
        _shown(call.name, call.arguments, call.result, None if call.name in tools else "unknown tool")
        for call in turn.written_calls
    ]


def agents_calls(turn: Turn, continuation: Sequence[Message]) -> list[dict[str, Any]]:
    """The calls in a reply, and then those of the task's tools that the agent's code made at that time.

    `continuation` is the next context of the lane, which holds what the agent passed on of each result.
    """
    results = {message.get("tool_call_id"): message["content"] for message in continuation}
    left, shown = [call for call in turn.calls if not call.data.get("before_any_request")], []
    for written in turn.agent_call.answer.get("tool_calls", ()) if turn.agent_call else ():
        name, arguments = written["function"]["name"], written["function"]["arguments"]
        alike = [call for call in left if call.name == name]
        made = next((call for call in alike if call.arguments == arguments), alike[0] if alike else None)
        left = [call for call in left if call is not made]
        result = results.get(written["id"], made and made.data.get("returned"))
        shown.append(_shown(name, arguments, result, "refused" if made and made.refused else None))
    return shown + [_made_by_code(call) for call in left]


def early_calls(turn: Turn) -> list[dict[str, Any]]:
    """Those that an agent made before its first request. The first turn holds them."""
    return [_made_by_code(call) for call in turn.calls if call.data.get("before_any_request")]


def _made_by_code(call: ToolCall) -> dict[str, Any]:
    shown = _shown(call.name, call.arguments, call.data.get("returned"), "refused" if call.refused else None)
    return shown | {"byCode": True}


def _shown(name: str, arguments: Mapping[str, Any], result: Any, fault: str | None) -> dict[str, Any]:
    return {"name": name, "arguments": argument_lines(arguments), "result": result, "fault": fault}


def argument_lines(arguments: Mapping[str, Any]) -> str:
    """A line for each, in which a text has no quotes or escapes."""
    return "\n".join(f"{name}: {_as_text(value)}" for name, value in arguments.items())


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
