"""An OpenAI-style API on loopback that answers from a Python function."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serve(policy):
    """`policy` maps a request's body to the reply's text or None. Yields the URL and the bodies received."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append(body)
            text = policy(body)
            for stop in body.get("stop") or ():
                text = text and text.split(stop)[0]
            choice = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
            data = json.dumps({"choices": [{"index": 0, **choice}]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", bodies=bodies)
        finally:
            server.shutdown()
