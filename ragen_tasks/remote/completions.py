"""How completion APIs refuse a prompt's length, a parameter, a reply or too many requests at once."""

import asyncio
import json
import logging
import math
import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from ragen_tasks.remote.retries import Response, Server, SetupError, is_congested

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
#: Groq's, Ollama's, llama.cpp's, Cohere's, Bedrock's and Gemini's words for a call of the model's that cannot be read.
_BAD_CALL = re.compile(
    r"tool_use_failed|failed_generation|output_parse_failed|error parsing tool call|failed to parse (input|tool call)"
    r"|invalid[ _]tool[ _]generation|invalid sequence as part of ToolUse|malformed_function_call",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content[_ ](filter|policy|management policy)|invalid_prompt|data_inspection_failed", re.I)
_UNSUPPORTED = re.compile(
    r"unsupported|not (be )?(support|permitted|allowed|recogni)|unknown|unrecogni|unexpected|deprecated|extra[ _]",
    re.IGNORECASE,
)
_VAGUE = re.compile(r"bad request|parameter|argument|validation|field|propert", re.IGNORECASE)

_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
#: What every request holds unasked, with the ways in which servers name it. What shapes a reply least comes first.
_ALWAYS_SENT = {"seed": r"\w*seed", "stop": r"stop\w*", "stop_sequences": r"stop\w*", "temperature": "temperature"}
_ALWAYS_SENT |= {name: name for name in ("skip_special_tokens", "spaces_between_special_tokens")}  # with tools
_CONTENT = ("model", "messages", "prompt", "input", "system", "tools")
_FOR_METRICS = ("logprobs", "top_logprobs")
#: For whatever a request leaves out, vLLM and SGLang take the checkpoint's own value, and llama.cpp one of its own.
_NEUTRAL = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}

_POLL_SECONDS = 0.02  # callers may be on different event loops, which share no semaphore
_ROUNDS_PER_RAISE = 8


def neutral_sampling(url: str) -> Mapping[str, float]:
    """What turns off all but the temperature. OpenAI's API has no other defaults, and refuses these."""
    return {} if url.startswith("https://api.openai.com/") else _NEUTRAL


def is_bad_call(response: Response) -> bool:
    """Whether the error is that the model wrote a call which the server cannot read."""
    return response.status >= 400 and response.says(_BAD_CALL)


def is_filtered(response: Response) -> bool:
    """Whether the service refuses to answer, for the content."""
    return response.status == 400 and response.says(_FILTERED)


def is_overflow(response: Response) -> bool:
    """Whether the server refuses the prompt for its length. A 5xx is the server's own trouble, whatever it says."""
    return 400 <= response.status < 500 and response.says(_OVERFLOW)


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


def text_of(content: Any) -> str:
    """A message's content. Null is an empty reply, and blocks that are not text, such as thinking, are left out."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(block["text"] for block in content if block.get("type", "text") == "text")


class Throttle:
    """Halves the number of requests in flight when they overfill the server's cache, and raises it again slowly.

    llama.cpp fails all running requests then. If they were only repeated, they would fail together again.
    """

    def __init__(self) -> None:
        self._limit = math.inf
        self._in_flight: set[object] = set()
        self._halvings = 0

    async def send(self, post: Callable[[], Awaitable[Response]]) -> Response:
        """Make a request as soon as there is room for it."""
        while len(self._in_flight) + 1 > self._limit:
            await asyncio.sleep(_POLL_SECONDS)
        ticket, halvings = object(), self._halvings
        self._in_flight.add(ticket)
        try:
            response = await post()
            if response.status < 300:
                self._limit += 1 / (_ROUNDS_PER_RAISE * self._limit)
            elif is_congested(response) and halvings == self._halvings:  # once for all that failed together
                self._limit, self._halvings = max(len(self._in_flight) // 2, 1), halvings + 1
            return response
        finally:
            self._in_flight.remove(ticket)


class Endpoint:
    """A server's completion API. It learns which parameters the server refuses, from its answers alone.

    Args:
        server: Whose it is.
        defaults: Sent unless a request has its own values. A server that refuses one has no such setting.
    """

    def __init__(self, server: Server, defaults: Mapping[str, Any] | None = None) -> None:
        self.server, self._defaults = server, defaults or {}
        self._imposed: Imposed = {}
        self._has_succeeded = False  # after that, the defaults are not what it refuses
        self._throttle = Throttle()

    async def complete(
        self, payload: Mapping[str, Any], post: Callable[[dict[str, Any]], Awaitable[Response]]
    ) -> tuple[Response, Imposed]:
        """One attempt at a request: the response that `Server.check` passes, and how the payload was changed for it.

        A parameter that a refusal names is dropped or renamed on trial. Only if the server then accepts the request
        does the change hold for later ones. One of the user's own is never dropped: its refusal is a `SetupError`.
        """
        unasked = [name for name in self._defaults if name not in payload]
        payload, doubted = {**self._defaults, **payload}, [] if self._has_succeeded else unasked

        async def send(imposed: Imposed) -> Response:
            response = await self._throttle.send(partial(post, _changed(payload, imposed)))
            response = _with_real_status(response)
            if response.status >= 400:
                response = response._replace(sent=str([payload.get(name) for name in _CONTENT[1:]]))
            return response if is_bad_call(response) else self.server.check(response)

        imposed = {name: change for name, change in self._imposed.items() if name in payload}
        response = first = await send(imposed)
        trials = _remedies(payload, imposed, response, doubted)
        while trial := next(trials, None):
            answer = await send(trial)
            if answer != response:  # else that was not the cause
                response, imposed = answer, trial
                trials = _remedies(payload, imposed, response, doubted)
        if response.status < 300 or is_unfinished(response):
            self._adopt(imposed, first, unasked)
        elif own := _refused_of_the_users(payload, response, unasked):
            raise SetupError(
                f"it does not take {own}. Remove that from --gen_kwargs or your agent. {self.server.cause(response)}"
            )
        return response, {name: change for name, change in imposed.items() if name not in unasked}

    def _adopt(self, imposed: Imposed, refusal: Response, unasked: Collection[str]) -> None:
        new = [f"{name} is {change}" for name, change in imposed.items() if name not in (*self._imposed, *unasked)]
        self._imposed |= imposed
        self._has_succeeded = True
        if new:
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


def _remedies(
    payload: Mapping[str, Any], imposed: Imposed, response: Response, unasked: Collection[str]
) -> Iterator[Imposed]:
    """What might get a refused request accepted: a change of each parameter that it names, and then of them all."""
    if not _is_about_parameters(response):
        return
    sent = _changed(payload, imposed)
    optional = {**{name: name for name in unasked}, **_ALWAYS_SENT}
    changes = {name: DROPPED for name, pattern in optional.items() if name in sent and _names(response, pattern)}
    # The token limit stays where only its value is wrong.
    if _UNSUPPORTED.search(response.text) or all(_names(response, name) for name in _OTHER_NAME):
        for name in (name for name in (*_OTHER_NAME, *_FOR_METRICS) if name in payload):
            if imposed.get(name) != DROPPED and _names(response, imposed.get(name, name).removeprefix(_SENT_AS)):
                changes[name] = _SENT_AS + _OTHER_NAME[name] if name in _OTHER_NAME and name in sent else DROPPED
    for name, change in changes.items():
        yield imposed | {name: change}
    if len(changes) > 1:
        yield imposed | changes
    unnamed = [name for name in unasked if name in sent and name not in changes]
    if unnamed and _VAGUE.search(response.text):
        yield imposed | changes | dict.fromkeys(unnamed, DROPPED)


def _refused_of_the_users(payload: Mapping[str, Any], response: Response, unasked: Collection[str]) -> str | None:
    ours = (*_ALWAYS_SENT, *_CONTENT, *_OTHER_NAME, "max_output_tokens", *unasked)
    named = (name for name in payload if name not in ours and _names(response, re.escape(name)))
    return next(named, None) if _is_about_parameters(response) and _UNSUPPORTED.search(response.text) else None


def _is_about_parameters(response: Response) -> bool:
    other_causes = (is_overflow, is_unfinished, is_bad_call, is_filtered)
    return response.status in (400, 422) and not any(is_cause(response) for is_cause in other_causes)


def _names(response: Response, pattern: str) -> bool:
    return bool(re.search(rf"\b{pattern}\b", response.text.replace("\\n", " "), re.IGNORECASE))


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
