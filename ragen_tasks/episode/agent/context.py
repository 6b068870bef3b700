"""From the messages of an agent's request to the context that the policy gets."""

import hashlib
import json
import marshal
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Any

from ragen_tasks.episode.agent.protocol import ApiError, ChatRequest, read_message
from ragen_tasks.episode.agent.tree import MessageNode
from ragen_tasks.episode.policy import Policy
from ragen_tasks.episode.prompt import joined
from ragen_tasks.episode.transcript import Message, with_native
from ragen_tasks.errors import InputError


class Conversations:
    """Those of one episode. Each request repeats the history, so a message is read once, and then looked up."""

    def __init__(self, policy: Policy, system: str | None) -> None:
        self._policy, self._system = policy, system
        self._messages: dict[bytes, Message] = {}  # by each form in which the agent has sent it, and by its JSON
        self._json: dict[int, bytes] = {}  # of each of those, by its id
        self._latest: tuple[list[Any], list[Message]] = [], []  # a request's messages, as sent and as read
        self._times_asked = Counter[bytes]()
        self._root, self._stored = MessageNode(), dict[str, MessageNode]()  # for `previous_response_id`
        #: What an API needs back with its replies: by our id of a call, or else by the hash of the conversation.
        self._natives: dict[str | int, dict[str, Any]] = {}
        self._native_ids: dict[str, str] = {}  # the agent gets ids of ours, since an API's may repeat

    def read(self, request: ChatRequest) -> list[Message]:
        """The conversation that a request asks to continue."""
        earlier = self._stored.get(request.previous_response_id) if request.previous_response_id else self._root
        if earlier is None:
            raise ApiError(f"There is no response {request.previous_response_id}.", "previous_response_not_found")
        sent, known = self._latest
        if request.messages[: len(sent)] != sent or (known and known[-1]["role"] == "assistant"):  # a reply may go on
            sent, known = [], []
        new = [self._message(own, place) for place, own in enumerate(request.messages_from(len(sent)), len(known))]
        self._latest = request.messages, known + new
        return earlier.messages() + known + new

    def key(self, request: ChatRequest, conversation: Sequence[Message]) -> int:
        """Concurrent requests arrive in any order, so one is known by its content, and by how often that has come.

        This is `derive_seed` of the two, which stored caches depend on, without writing each message as JSON again.
        """
        messages = self._with_system(request, conversation)
        texts = b", ".join([self._json.get(id(message)) or _as_json(message) for message in messages])
        options = _as_json(request.options) if request.options else b""
        digest = hashlib.sha256(b'["[[%b], %b]%b", ' % (texts, _as_json(request.schemas()), options))
        self._times_asked[content := digest.digest()] += 1
        digest.update(b"%d]" % self._times_asked[content])
        return int.from_bytes(digest.digest()[:4], "big") >> 1

    def context(self, request: ChatRequest, conversation: Sequence[Message]) -> list[Message]:
        """What the policy is given. All that it would not heed in another form is put into the messages' text."""
        if self._natives:
            natives = zip(conversation, map(self._natives.get, _hashes(conversation)), strict=True)
            conversation = [{**own, "native": native} if native else own for own, native in natives]
        context = self._with_system(request, conversation)
        if request.options and not self._policy.takes_options:
            context[0] = {**context[0], "content": joined("\n\n", context[0]["content"], request.options_in_words())}
        if "name" in set().union(*context) and not self._shows_names:
            context = _with_names_in_text(context)
        if "system" in map(itemgetter("role"), context[1:]) and not self._shows_later_system:
            context = _with_one_system_message(context)
        return context

    def answered(
        self, conversation: Sequence[Message], answer: Message, native: dict[str, Any] | None, stored_as: str | None
    ) -> Message:
        """Take note of a reply. Gives it as later contexts will hold it."""
        ours = [call["id"] for call in answer.get("tool_calls", ())]
        if native and ours:
            theirs = [call["id"] for call in with_native(answer, native)["tool_calls"]]
            self._native_ids.update(zip(ours, theirs, strict=True))
            self._natives |= dict.fromkeys(ours, native)
        kept = self._message(answer, 0)
        if native and not ours:
            self._natives[_hashes([*conversation, kept])[-1]] = native
        if stored_as:
            self._stored[stored_as] = self._root.extended([*conversation, kept])
        return {**kept, "native": native} if native else kept

    def _message(self, sent: Any, place: int) -> Message:
        name = marshal.dumps(sent, 2)  # several times as fast as JSON. Later versions depend on reference counts
        if name not in self._messages:
            message = read_message(sent, place)
            if self._policy.takes_options:  # a chat API gets its reasoning back in its own form
                message.pop("reasoning_content", None)
            text = _as_json(message)
            for call in message.get("tool_calls", ()):
                if native := self._natives.get(call["id"]):
                    message["native"], call["id"] = native, self._native_ids[call["id"]]
            if message.get("tool_call_id") in self._native_ids:
                message["tool_call_id"] = self._native_ids[message["tool_call_id"]]
            self._messages[name] = self._messages.setdefault(text, message)
            self._json[id(self._messages[name])] = text
        return self._messages[name]

    def _with_system(self, request: ChatRequest, conversation: Sequence[Message]) -> list[Message]:
        """The task's system message goes before the agent's own."""
        first, *rest = [*request.preamble(), *conversation]
        if self._system and first["role"] == "system":
            return [{**first, "content": f"{self._system}\n\n{first['content']}"}, *rest]
        return [{"role": "system", "content": self._system}, first, *rest] if self._system else [first, *rest]

    @cached_property
    def _shows_names(self) -> bool:
        return self._shows("name", ["user", "assistant", "user"])

    @cached_property
    def _shows_later_system(self) -> bool:
        return self._shows("content", ["system", "system", "user", "assistant", "system", "user"])

    def _shows(self, key: str, roles: Sequence[str]) -> bool:
        """Whether the prompt for messages with these roles changes with that key of each."""
        same = [{"role": role, "content": str(place), key: str(place)} for place, role in enumerate(roles)]
        changed = ([*same[:place], {**own, key: "9"}, *same[place + 1 :]] for place, own in enumerate(same))
        try:
            first, *others = [(prompt.text, prompt.ids) for prompt in map(self._policy.encode, [same, *changed])]
        except InputError:
            return False
        return self._policy.takes_options or first not in others


def _with_names_in_text(context: Sequence[Message]) -> list[Message]:
    """Users who speak in a row become one message, since many templates need the roles to alternate."""
    result: list[Message] = []
    for message in map(dict, context):
        message["content"] = joined(": ", message.pop("name", ""), message["content"])
        if result and message["role"] == result[-1]["role"] == "user":
            message["content"] = joined("\n\n", result.pop()["content"], message["content"])
        result.append(message)
    return result


def _with_one_system_message(context: Sequence[Message]) -> list[Message]:
    """A later one joins the message before it. After a reply, it begins the user's next message."""
    result, is_open = [context[0]], False
    for message in context[1:]:
        last, is_system = result[-1], message["role"] == "system"
        text = f"System: {message['content']}" if is_system and last["role"] != "system" else message["content"]
        if is_system and last["role"] == "assistant":
            result.append({"role": "user", "content": text})
        elif is_system or (is_open and message["role"] == last["role"]):
            result[-1] = {**last, "content": joined("\n\n", last["content"], text)}
        else:
            result.append(message)
        is_open = is_system and result[-1]["role"] == "user"
    return result


def _hashes(conversation: Sequence[Message]) -> list[int]:
    """Of the roles and texts up to each message."""
    said = ((message["role"], message["content"]) for message in conversation)
    return list(accumulate(said, lambda before, own: hash((before, own)), initial=0))[1:]


def _as_json(value: Any) -> bytes:
    """Its JSON, as that stands inside a JSON string."""
    return json.dumps(json.dumps(value, sort_keys=True))[1:-1].encode()
