"""An agent's requests as a tree, so that a transcript holds each message once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ragen_tasks.episode.transcript import AgentCall, Message, ToolSchema


@dataclass(eq=False, repr=False, slots=True)
class MessageNode:
    """A conversation, as its last message and the conversation before that. Equal beginnings are held once."""

    message: Message = field(default_factory=dict)
    before: "MessageNode | None" = None
    call: int | None = None  # the earliest that held it
    following: list["MessageNode"] = field(default_factory=list)

    def extended(self, messages: Iterable[Message], call: int | None = None) -> "MessageNode":
        """This conversation, followed by these messages."""
        node = self
        for message in messages:
            for child in node.following:
                if child.message is message or child.message == message:
                    break
            else:
                node.following.append(child := MessageNode(message, node, call))
            node = child
        return node

    def messages(self) -> list[Message]:
        """All of the conversation."""
        node, messages = self, []
        while node.before:
            messages.append(node.message)
            node = node.before
        return messages[::-1]


class CallTree:
    """The calls of one episode, in the order of its turns."""

    def __init__(self) -> None:
        self._root, self._tools = MessageNode(), list[Sequence[ToolSchema]]()

    def add(self, context: Sequence[Message], tools: Sequence[ToolSchema], answer: Message) -> AgentCall:
        """Record the next call. Its parent shares the most messages with it, and is the earliest that does."""
        number, shared = len(self._tools), len(context)
        node = self._root.extended(context, number)
        node.extended([answer], number)
        while node.before and node.call == number:
            node, shared = node.before, shared - 1
        has_parents_tools = node.call is not None and self._tools[node.call] == tools
        self._tools.append(self._tools[node.call or 0] if has_parents_tools else tools)
        own_tools = None if has_parents_tools else list(tools)
        return AgentCall(
            parent=node.call, shared=shared, messages=list(context[shared:]), tools=own_tools, answer=answer
        )
