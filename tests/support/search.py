"""Corpora, a tiny encoder and a faulty retrieval server."""

import json
import random
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from ragen_tasks.retrieval import Passage
from support import write_rows

WORDS = [f"w{number}" for number in range(500)]


def made_up_passages(count, seed=0):
    rng = random.Random(seed)
    return [Passage(rng.choice(WORDS), " ".join(rng.sample(WORDS, rng.randint(6, 12)))) for _ in range(count)]


def write_corpus(path, passages):
    """In the layout of wiki-18."""
    rows = [{"id": str(row), "contents": f'"{title}"\n{text}'} for row, (title, text) in enumerate(passages)]
    return write_rows(path, rows)


def tiny_encoder(folder, seed=0, dimension=64):
    """A BERT with random weights and no sense of place, so that texts which share words lie close."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "passage", ":", '"', *WORDS]
    BertTokenizer({word: number for number, word in enumerate(vocabulary)}).save_pretrained(folder)
    torch.manual_seed(seed)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertModel(BertConfig(vocab_size=len(vocabulary), hidden_size=dimension, **shape))
    model.embeddings.position_embeddings.weight.data.zero_()
    model.embeddings.token_type_embeddings.weight.data.zero_()
    model.save_pretrained(folder)
    return str(folder)


def search_r1_answer(request):
    """What Search-R1's server would send, with the query as the passage."""
    hits = [[{"document": {"id": "7", "contents": f'"Echo"\n{query}'}, "score": 0.8}] for query in request["queries"]]
    return 200, {"result": hits}


@contextmanager
def retrieval_server(answer=search_r1_answer):
    """`answer` maps a request to (status, JSON or text), "silence", "trickle" or "hang up". Yields URL and requests."""
    requests, closing = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = answer(requests[-1]) if self.path == "/retrieve" else (404, "Not Found")
            with suppress(OSError):
                if reply == "silence":
                    closing.wait()
                elif reply == "trickle":
                    self.begin(200, 10**6)
                    while not closing.wait(0.01):
                        self.wfile.write(b" ")
                elif reply != "hang up":
                    status, body = reply
                    data = (body if isinstance(body, str) else json.dumps(body)).encode()
                    self.begin(status, len(data))
                    self.wfile.write(data)

        def begin(self, status, length):
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            closing.set()
            server.shutdown()
