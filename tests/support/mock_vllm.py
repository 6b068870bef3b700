"""`vllm serve` as a judge on loopback: slow to start, and with a rating that depends on the case."""

import argparse
import json
import os
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def install(folder):
    """Gives a PATH on which `vllm` is this file, and `python` the one that runs the tests."""
    (folder / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{__file__}" "$@"\n')
    (folder / "vllm").chmod(0o755)
    return os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])


class Judge(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({})

    def do_POST(self):
        case = self.rfile.read(int(self.headers["Content-Length"]))
        message = {"role": "assistant", "content": f"Score: {zlib.crc32(case) % 2}"}
        self.answer({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("serve", "model", "--host", "--port", "--tensor-parallel-size"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    print(f"GPUs {os.environ['CUDA_VISIBLE_DEVICES']} of {arguments.tensor_parallel_size}", flush=True)
    print(f"FlashInfer: {os.environ.get('VLLM_USE_FLASHINFER_SAMPLER')}", flush=True)
    time.sleep(1)
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer((arguments.host, int(arguments.port)), Judge).serve_forever()
