"""How completion APIs refuse a prompt's length, a parameter or a reply."""

import json
import logging
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ragen_tasks.utils.remote import Response, Server
from ragen_tasks.utils.throttle import Throttle

logger = logging.getLogger(__name__)

DROPPED = "dropped"
_SENT_AS = "sent as "
#: For each parameter that a server refused, `DROPPED` or "sent as NAME".
Imposed = dict[str, str]

_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit|overflow)|max(imum)?[ _](context|(model|prompt|input|seq\w*)[ _]len)"
    r"|\b(input|prompt)s?\b.{0,60}\b(exceed\w*|too (long|large)|longer than|less than \d)"
    r"|too many (\w+ )?tokens|(model|input|prompt) token limit|token limit exceeded|range of input length"
    r"|reduce the length|`inputs` tokens \+ `max_new_tokens`|max_\w*tokens\W+must be at least 1, got",
    re.IGNORECASE,
)
_TOKEN_COUNT = re.compile(
    r"(?:\(|n_ctx\W+|tokens\W+|(?:length|limit|size|window) (?:is|of) )(\d[\d,]*)\b|\b(\d[\d,]*) (?:\w+ )?tokens"
)
_UNFINISHED = re.compile(r"could not finish the message because max_\w*tokens", re.IGNORECASE)
_UNSUPPORTED = re.compile(
    r"unsupported|not (be )?(support|permitted|allowed|recogni)|unknown|unrecogni|unexpected|deprecated|extra[ _]",
    re.IGNORECASE,
)

_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
#: What every request holds unasked, with the ways in which servers name it. What shapes a reply least comes first.
_ALWAYS_SENT = {"seed": r"\w*seed", "stop": r"stop\w*", "stop_sequences": r"stop\w*", "temperature": "temperature"}
_CONTENT = ("model", "messages", "prompt", "system", "tools")


def is_overflow(response: Response) -> bool:
    """Whether the server refuses the prompt for its length. A 5xx is the server's own trouble, whatever it says."""
    return 400 <= response.status < 500 and bool(_OVERFLOW.search(response.text))


def largest_token_count(response: Response) -> int:
    """Of those that an overflow names: the prompt's, the request's or the server's limit. 0 if it names none."""
    return max((int((a or b).replace(",", "")[:12]) for a, b in _TOKEN_COUNT.findall(response.text)), default=0)


def is_unfinished(response: Response) -> bool:
    """Whether this is OpenAI's error for a reply whose hidden reasoning reached the token limit."""
    return response.status == 400 and bool(_UNFINISHED.search(response.text))


def only_choice(body: Mapping[str, Any]) -> dict[str, Any]:
    """The choice of an OpenAI-style response. It raises a ValueError or LookupError if that holds no reply."""
    [choice] = body["choices"]
    finish = choice.get("finish_reason")
    if body.get("error") or choice.get("error") or finish in ("error", "abort", "content_filter", "refusal"):
        raise ValueError("an error")
    if "text" not in choice or "message" in choice:
        message = choice["message"]
        is_bare = not set(message) - {"role", "refusal"}  # as Gemini's is, when reasoning took all tokens
        if message.get("refusal") or (is_bare and finish != "length"):
            raise ValueError("no message")
    return choice


class Endpoint:
    """A server's completion API. It learns which parameters the server refuses, from its answers alone."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._imposed: Imposed = {}
        self._throttle = Throttle()

    async def complete(
        self, payload: Mapping[str, Any], post: Callable[[dict[str, Any]], Awaitable[Response]]
    ) -> tuple[Response, Imposed]:
        """One attempt at a request: the response that `Server.check` passes, and how the payload was changed for it.

        A parameter that a refusal names is dropped or renamed on trial. Only if the server then accepts the request
        does the change hold for later ones.
        """

        async def send(imposed: Imposed) -> Response:
            response = await self._throttle.send(partial(post, _changed(payload, imposed)))
            return self.server.check(_with_real_status(response))

        imposed = {name: change for name, change in self._imposed.items() if name in payload}
        response = first = await send(imposed)
        trials = _remedies(payload, imposed, response)
        while trial := next(trials, None):
            answer = await send(trial)
            if answer != response:  # else that was not the cause
                response, imposed = answer, trial
                trials = _remedies(payload, imposed, response)
        if response.status < 300 or is_unfinished(response):
            self._adopt(imposed, first)
        return response, imposed

    def _adopt(self, imposed: Imposed, refusal: Response) -> None:
        if new := [f"{name} is {change}" for name, change in imposed.items() if name not in self._imposed]:
            self._imposed |= imposed
            logger.warning(
                "%s refuses a parameter, so from now on %s. It said: %s",
                *(self.server.public_url, " and ".join(new), self.server.cause(refusal)),
            )


def _changed(payload: Mapping[str, Any], imposed: Imposed) -> dict[str, Any]:
    return {
        imposed.get(name, name).removeprefix(_SENT_AS): value
        for name, value in payload.items()
        if imposed.get(name) != DROPPED
    }


def _remedies(payload: Mapping[str, Any], imposed: Imposed, response: Response) -> Iterator[Imposed]:
    """What might get a refused request accepted: a change of each parameter that it names, and then of them all."""
    if response.status not in (400, 422) or is_overflow(response) or is_unfinished(response):
        return
    text = response.text.replace("\\n", " ")

    def is_named(pattern: str) -> bool:
        return bool(re.search(rf"\b{pattern}\b", text, re.IGNORECASE))

    sent = _changed(payload, imposed)
    changes = {name: DROPPED for name, pattern in _ALWAYS_SENT.items() if name in sent and is_named(pattern)}
    # The token limit and the user's own parameters stay where only their value is wrong.
    if _UNSUPPORTED.search(text) or all(map(is_named, _OTHER_NAME)):
        for name in payload:
            if name in (*_ALWAYS_SENT, *_CONTENT) or imposed.get(name) == DROPPED:
                continue
            if is_named(re.escape(imposed.get(name, name).removeprefix(_SENT_AS))):
                changes[name] = _SENT_AS + _OTHER_NAME[name] if name in _OTHER_NAME and name in sent else DROPPED
    for name, change in changes.items():
        yield imposed | {name: change}
    if len(changes) > 1:
        yield imposed | changes


def _with_real_status(response: Response) -> Response:
    """A gateway that has already sent its 200 puts the status of a later error into the body."""
    if response.status != 200 or '"error"' not in response.text:
        return response
    try:
        body = json.loads(response.text)
        error = body.get("error") or body["choices"][0]["error"]
    except (ValueError, LookupError, TypeError, AttributeError):
        return response
    if not error:
        return response
    code = str(error.get("code")) if isinstance(error, dict) else ""
    status = int(code) if re.fullmatch(r"[45]\d\d", code) else 500
    return response._replace(status=status, text=f"(in the body of a 200) {json.dumps(error, ensure_ascii=False)}")
