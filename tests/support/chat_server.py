"""An API on loopback that answers from a Python function, in OpenAI's protocols or Anthropic's."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple

ANTHROPIC_KEYS = {
    "model",
    "messages",
    "system",
    "max_tokens",
    "temperature",
    "stop_sequences",
    "thinking",
    "top_p",
    "tools",
}


class Raw(NamedTuple):
    """A response as it is sent. A body that is not text is sent as JSON."""

    status: int
    body: object
    headers: tuple = ()


def words_in(text):
    """The server's tokens are words."""
    return len(text) if isinstance(text, list) else len(text.split())


def generated(text, limit, stops):
    """The text up to a stop or the limit, and whether it was cut."""
    for stop in stops or ():
        text = text.split(stop)[0]
    return (" ".join(text.split()[:limit]), True) if words_in(text) > limit else (text, False)


def openai_response(body, text):
    if body.get("stop") == []:
        return Raw(400, {"error": {"message": "'stop' must hold 1 to 4 strings."}})
    limit = body.get("max_tokens") or body.get("max_completion_tokens") or 10**9
    text, cut = (None, False) if text is None else generated(text, limit, body.get("stop"))
    prompts = [message["content"] for message in body["messages"]] if "messages" in body else [body["prompt"]]
    choice = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
    usage = {"prompt_tokens": sum(map(words_in, prompts)), "completion_tokens": words_in(text or "")}
    return Raw(200, {"choices": [{"index": 0, **choice, "finish_reason": "length" if cut else "stop"}], "usage": usage})


def anthropic_response(body, policy):
    stops = body["stop_sequences"]
    if set(body) - ANTHROPIC_KEYS or not all(isinstance(stop, str) and stop.strip() for stop in stops):
        return Raw(400, {"type": "error", "error": {"type": "invalid_request_error", "message": str(body)}})
    messages = [{"role": message["role"], "content": message["content"][0].get("text")} for message in body["messages"]]
    reply = policy({**body, "messages": messages})
    if isinstance(reply, Raw):
        return reply
    text, cut = generated(reply, body["max_tokens"], stops)
    blocks = [
        {"type": "thinking", "thinking": "Perhaps <answer>Down</answer>", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": text[:5]},
        {"type": "text", "text": text[5:]},
    ]
    usage = {"input_tokens": 7, "cache_read_input_tokens": 100, "output_tokens": words_in(text) + 2}
    return Raw(200, {"content": blocks, "stop_reason": "max_tokens" if cut else "end_turn", "usage": usage})


@contextmanager
def serve(policy, port=0):
    """`policy` maps a request's body to the reply's text, None or a `Raw`. Yields the URL and what was received."""
    bodies, heads = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            heads.append(f"{self.path} {self.headers}")
            bodies.append(body)
            reply = anthropic_response(body, policy) if "anthropic-version" in self.headers else policy(body)
            status, content, headers = reply if isinstance(reply, Raw) else openai_response(body, reply)
            data = (content if isinstance(content, str) else json.dumps(content)).encode()
            with suppress(ConnectionError):  # the client may have been killed
                self.send_response(status)
                for header in (("Content-Type", "application/json"), ("Content-Length", len(data)), *headers):
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(
                url=f"http://127.0.0.1:{server.server_port}/v1", port=server.server_port, bodies=bodies, heads=heads
            )
        finally:
            server.shutdown()
