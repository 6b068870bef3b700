"""An agent's requests as a tree, so that a transcript holds each message once."""

from collections.abc import Sequence

from ragen_tasks.episode.transcript import AgentCall, Message, ToolSchema


class CallTree:
    """The calls of one episode, in the order of its turns."""

    def __init__(self) -> None:
        self._paths: list[tuple[list[Message], Sequence[ToolSchema]]] = []

    def add(self, context: Sequence[Message], tools: Sequence[ToolSchema], answer: Message) -> AgentCall:
        """Record the next call. Its parent shares the most messages with it, and is the earliest that does."""
        lengths = [_shared_length(path, context) for path, _ in self._paths]
        shared = max(lengths, default=0)
        parent = lengths.index(shared) if shared else None
        has_parents_tools = parent is not None and self._paths[parent][1] == tools
        self._paths.append(([*context, answer], tools))
        return AgentCall(
            parent=parent,
            shared=shared,
            messages=list(context[shared:]),
            tools=None if has_parents_tools else list(tools),
            answer=answer,
        )


def _shared_length(first: Sequence[Message], second: Sequence[Message]) -> int:
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
